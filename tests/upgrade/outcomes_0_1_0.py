"""How each run in 0.1.0's fixture must end, and every effect that it may make under both releases together."""

APPROVAL = {"next": "approve", "note": "lawful"}
LARGE_TEXT = "the quick brown fox " * 15_000

ANSWERS_PAID_MORE_THAN_ONCE = {"vote": 2, "draft": 3, "sort b'plain'": 2}
"""Two identical calls in one step, one call in each of three laps, and one for each of two equal items."""

PARCELS = [
    "Payment(method=Card(kind='card', expires=datetime.date(2031, 3, 1)), reference=7)",
    "Payment(method=Transfer(kind='transfer', amount=Decimal('12.50')), reference='7')",
    r"Note(body=b'Zo\xc3\xab\n')",
    r"Scan(image=b'\x89PNG\xff\x00')",
    "Approve(reason='fine')",
    "b'plain'",
    r"b'na\xc3\xafve\x00'",
    "b'aGVsbG8='",
    "b'plain'",
]
DRAFTS = ["DRAFT", "DRAFT #2", "DRAFT #3"]
RESERVED = ["reserve ink", "reserve paper"]
ORDERED = [*RESERVED, "charge 30", "book courier", "mail customer"]
UNDONE = ["undo <reserve ink>", "undo <reserve paper>", "undo <charge 30>"]
BILLED = ["invoice", "book revenue"]

OUTPUTS = {}
EFFECTS = {}
EFFECTS_UNDER_MINTED_IDS = ["thank for 5", "thank for 6", "reserve index", "reserve index"]
"""Of the deliveries of payments, and of the runs that the two archives trigger."""
FAILED = ["order-failed", "order-undoing"]
CANCELLED = ["order-cancelled", "approval-cancelled", "approval-cancel-unread"]


def expect(workflow, names, output, effects=()):
    """An output of None is that of a run that does not succeed."""
    for run_id in (f"{workflow}-{name}" for name in names.split()):
        if output is not None:
            OUTPUTS[run_id] = output
        if effects:
            EFFECTS[run_id] = effects


def digest(names, pages=3, style="PLAIN"):
    effects = ["store TAG PLAIN PAGE 0"]
    if style != "PLAIN":
        effects.append(f"replace TAG PLAIN PAGE 0 with TAG {style} PAGE 0")
    report = [f"{kind} PAGE {page}" for kind in (f"TAG {style}", "SCORE") for page in range(pages)]
    output = {"report": [*report, "VOTE", "VOTE #2", "GIST"], "receipt": f"<{effects[-1]}>"}
    expect("digest", names, {"publish": output}, effects)


def order(names, more_effects=(), reserved=RESERVED, amount=30, billed=False):
    receipts = [f"<{effect}>" for effect in (*reserved, f"charge {amount}", "book courier", "mail customer")]
    expect("order", names, {"confirm": {"receipts": receipts, "billed": billed}}, [*ORDERED, *more_effects])


def shelf(names, titles):
    expect("shelf", names, {"catalogue": [f"BLURB {title.upper()}" for title in titles]})
    EFFECTS.update({f"shelf-{name}/books/{title}": [f"reserve {title}"] for name in names.split() for title in titles})


digest("done redacted letters credit paused shadowing unread")
digest("rerun shadowed", style="TERSE")
digest("budget", pages=6)
digest("flight", pages=8)

order("done doubt refused reserving charging unread")
order("changed", ["undo <charge 30>", "charge 45"], amount=45)
order("shortened", ["undo <reserve paper>"], reserved=["reserve ink"])
order("kept", reserved=["reserve ink"])
order("billed billing billing-blocked event-unread", BILLED, billed=True)
order("billed-twice", 2 * BILLED, billed=True)  # both under 0.1.0
expect("order", "failed undoing", None, [*ORDERED, *UNDONE])
expect("order", "cancelled", None, ["reserve paper", "undo <reserve paper>"])
expect("order", "deleted", None, ORDERED)

ANNOUNCED = {"announce": ["<Buy a mill>", "lawful", "approve", "approve"]}
expect("approval", "done token early half signal-unread", ANNOUNCED, ["mail link", "Buy a mill"])
expect("approval", "rejected", {"legal": APPROVAL | {"next": "reject"}}, ["mail link"])
expect("approval", "cancelled cancel-unread", None, ["mail link"])
expect("reminder", "due", {"remind": "<remind>"}, ["remind"])

GREETED = ["greet ada", "greet bo", "greet cy"]
expect("campaign", "tolerated backoff parked behind", {"greet": [f"<{effect}>" for effect in GREETED]}, GREETED)
expect("campaign", "triaged", {"greet": ["by phone", "<greet cyril>"]}, ["greet cyril"])

shelf("done blocked unpublished", "ab")
shelf("flight", "abcd")

expect("essay", "done flight", {"text_only": DRAFTS}, [f"save {draft}" for draft in DRAFTS])
expect("archive", "done flight", {"total": {"text": LARGE_TEXT.upper(), "sum": 1050 * 1049}})
expect("mailroom", "done flight", {"inventory": PARCELS}, [f"file {parcel}" for parcel in PARCELS])
expect("quote", "renamed extended", {"bill": 40})
