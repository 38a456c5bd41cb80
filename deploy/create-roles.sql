-- Run once, when the Postgres volume is new. The roles can only log in until `fanfold migrate` grants their rights.
\getenv orchestrator_password FANFOLD_ORCHESTRATOR_PASSWORD
\getenv worker_password FANFOLD_WORKER_PASSWORD
CREATE ROLE fanfold_orchestrator LOGIN PASSWORD :'orchestrator_password';
CREATE ROLE fanfold_worker LOGIN PASSWORD :'worker_password';
