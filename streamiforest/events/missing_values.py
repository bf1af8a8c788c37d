"""The tokens that mean a missing value, in lower case."""

MISSING_VALUE_TOKENS = frozenset(
    {"", "-", "--", "?", "na", "n/a", "n.a.", "nan", "null", "none", "nil", "undefined"}
    | {"<na>", "\\n"}  # pandas, and database dumps
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#nv"}
)
