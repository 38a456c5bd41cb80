-- A worker passes a run's input through its type's code once, and the input is then stored as that made it.

ALTER TABLE ns.generations
    ADD COLUMN input_as_sent text,
    ADD COLUMN awaits_admission boolean NOT NULL DEFAULT false;
