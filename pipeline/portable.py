"""A stage as plain data, for a process that has no spec: a served model, or a job that answers a file."""

from dataclasses import replace
from typing import Any, Self

from pydantic import BaseModel

from pipeline import registry
from pipeline.errors import UserError
from pipeline.project_modules import SOURCE_ENCODING, ProjectModule
from pipeline.redact import redact
from pipeline.stage import Stage
from pipeline.validation import validate


class PortableStage(BaseModel):
    kind: str
    version: int
    options: dict[str, Any]
    source: str | None
    """Of a user's own stage, with a character for each byte."""
    not_served: tuple[str, ...] = ()
    modules: dict[str, ProjectModule] = {}
    """The project's modules that `source` imports."""

    @classmethod
    def of(cls, kind: registry.Kind, stage: Stage) -> Self:
        source = kind.source.content.decode(SOURCE_ENCODING) if kind.source else None
        modules = kind.source.modules if kind.source else {}
        options = stage.model_dump(mode="json", exclude_unset=True, by_alias=True)
        return cls(
            kind=kind.name,
            version=stage.version,
            options=redact(options),
            source=redact(source),
            not_served=stage.not_served,
            modules={name: replace(module, source=redact(module.source)) for name, module in modules.items()},
        )

    def build(self) -> Stage:
        if self.source is None:
            stage_class = registry.installed_kind(self.kind).stage_class
        else:
            source = registry.StageSource(self.source.encode(SOURCE_ENCODING), self.modules)
            stage_class = registry.kind_in(source, f"{self.kind}.py", self.kind).stage_class
        if stage_class.version != self.version:
            raise UserError(
                f"this model was made by version {self.version} of `{self.kind}`, and this process has imported "
                f"version {stage_class.version}; load it in a process that has not imported Clozeline"
            )
        return validate(stage_class, self.options)
