"""Checks that a stored model can read given shards."""

from pipeline.errors import UserError
from stages.model_io.artifact import ModelArtifact
from stages.models.registry import FAMILIES
from stages.objectives.shards import Shards


def require_compatible(
    artifact: ModelArtifact, model_name: str, shards: Shards, shards_name: str, is_vocabulary_adapted: bool = False
) -> None:
    """Raise `UserError` on a mismatch. `is_vocabulary_adapted` means that the caller gives the model the shards'."""
    family = artifact.family
    if family.objective != shards.index["objective"]:
        raise UserError(f"`{model_name}` needs shards of `objective: {family.objective}`")
    if artifact.vocabulary.digest != shards.objective.vocabulary.digest and not is_vocabulary_adapted:
        raise UserError(f"`{model_name}` and `{shards_name}` have different vocabularies; shard with the model's")
    if (family is FAMILIES["elmo"]) != (shards.index["options"].get("direction") == "both"):
        raise UserError(f"ELMo, and nothing else, reads shards of `direction: both`; check `{shards_name}`")
    if artifact.is_backward != shards.backward:
        raise UserError(f"`{model_name}` and `{shards_name}` read in opposite directions; check `direction`")
    if shards.objective.length > (max_positions := artifact.config.max_positions):
        raise UserError(f"`{model_name}` has only {max_positions} positions; shard with a shorter `length`")
