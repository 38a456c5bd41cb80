"""Between Python values and JSON: a value arrives as it was sent, or is refused where it is written.

A value is written as pydantic writes its annotation. Where the annotation leaves room for doubt, the writer reads its
own JSON back, and if that gives anything else, it adds a mark (see `fanfold_schemas.marks`) that says what was sent.

    traits       what an annotation's core schema holds, and so whether there is room for doubt
    variants     the validators, made from that schema with a type's code left out where it has already run
    forms        the serializers, and the plain JSON of what pydantic cannot write
    kinds        each kind of Python value, reduced to simpler ones and rebuilt
    description  a mark from a value, and the value from its mark
    typed        `Codec`, which puts those together for one annotation
    origins      reading a value that was written under another annotation
    admission    passing a value from outside through its type's code
"""
