"""Everything that runs in a worker. Each package imports only those below it, and import-linter checks that.

worker/                  the process: reads work, claims it, schedules the calls and sends their results
handler/, subscribers/   calls one handler for one record; turns a subscription's records into runs
effects/                 effects and their compensation
api/                     what a handler receives: `Context`, `Outputs`, `History` and `Event`
models/, messages/       model calls; `ctx.emit`, `ctx.trigger` and `ctx.signal`
step/                    one running call of a handler, and the services that it may use
ports/                   the protocols of those services, which `fanfold.testing` implements in memory
concurrency/             the event loop, threads, group commit, and the bridge between sync and async code
"""
