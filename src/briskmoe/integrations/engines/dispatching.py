"""What the engines' dispatchers send between ranks."""

from briskmoe import Experts

FP8_GROUP = 128  # columns that share a scale


def scale_groups(experts: Experts) -> int:
    """The scales in a row. Rows travel as FP8 where the model was trained for that, and else with none."""
    groups, rest = divmod(experts.hidden_size, FP8_GROUP)
    return groups if experts.format == "fp8_block" and experts.precision != "a16" and not rest else 0
