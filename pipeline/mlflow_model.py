"""A stage's artifact as an MLflow model, which holds Clozeline's code and no pickle."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
from mlflow.entities import LoggedModel
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Map, Schema
from packaging.requirements import Requirement

from pipeline.errors import CorruptArtifactError
from pipeline.folder import Folder
from pipeline.manifest import MANIFEST
from pipeline.portable import PortableStage
from pipeline.registry import GROUP
from pipeline.shipment import stage_code
from pipeline.store import Attempt

OUTPUT = "artifacts/stage/output"
ONLY_FOR_RUNS = ("deepspeed", "ray")


@contextmanager
def model_files(
    model: LoggedModel,
    attempt: Attempt,
    stage: PortableStage,
    example: Mapping[str, str],
    optional_columns: Sequence[str],
) -> Iterator[dict[str | None, str]]:
    """Local folders, by their place in the model. The weights are apart, or MLflow would copy them twice more."""
    with tempfile.TemporaryDirectory() as name:
        draft = Folder.at(name)
        (draft / "stage").write("stage.json", stage.model_dump_json(indent=2).encode())
        attempt.folder.copy(MANIFEST, draft / "stage")
        (code := Path(name, "code")).mkdir()
        stage_code(code)
        columns = (*example, *optional_columns)
        inputs = Schema([ColSpec("string", column, required=column in example) for column in columns])
        # Learning the fields of an answer would take loading the network, on a head that may have no room for it.
        signature = ModelSignature(inputs, Schema([ColSpec(Map(AnyType()))]))
        with warnings.catch_warnings(action="ignore"):  # its advice on type hints
            mlflow.pyfunc.save_model(
                f"{name}/model",
                mlflow_model=Model(model.artifact_location, model.source_run_id, model_id=model.model_id),
                python_model=str(Path(__file__).with_name("mlflow_served.py")),
                artifacts={"stage": f"{name}/stage"},
                code_paths=sorted(map(str, code.iterdir())),
                signature=signature,
                input_example=pd.DataFrame([example]),
                model_config={"with": {}},
                pip_requirements=requirements(stage),
            )
        output = attempt.artifact.folder
        served = [
            file for file in attempt.manifest.files if not any(fnmatchcase(file, each) for each in stage.not_served)
        ]
        if not output.is_local or len(served) < len(attempt.manifest.files):
            for file in served:
                output.copy(file, draft / "output")
            output = draft / "output"
        elif problem := attempt.verify():  # MLflow reads these files by path
            raise CorruptArtifactError(f"{attempt.folder} is not logged as a model: {problem}")
        yield {None: f"{name}/model"} | ({OUTPUT: output.path} if served else {})


def requirements(stage: PortableStage) -> list[str]:
    """The installed versions, without a build such as `+cpu`, which only some index has."""
    needed = (Requirement(line) for line in metadata.requires("clozeline") or ())
    names = {one.name for one in needed if not one.marker and one.name not in ONLY_FOR_RUNS}
    if stage.source is None:
        names |= {point.dist.name for point in metadata.entry_points(group=GROUP, name=stage.kind) if point.dist}
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in sorted(names - {"clozeline"})]
