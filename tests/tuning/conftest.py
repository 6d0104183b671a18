from support.tuning_helpers import shipped  # noqa: F401
