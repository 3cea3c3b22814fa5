"""A grammar that a reply must follow."""

import msgspec


class Constraint(msgspec.Struct, frozen=True):
    # llguidance's Lark dialect.
    lark: str
    # Text that may hold special tokens, which a Lark string cannot match. The grammar names entry N
    # as the rule `literal_N`, and the worker defines that rule from the model's vocabulary.
    literals: tuple[str, ...] = ()
    # The reply is free, and cannot end, until it has produced this text (the end of thinking).
    after: str = ""
