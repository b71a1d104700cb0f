"""The code of a logged model. MLflow keeps a copy of this file, and runs it to load the model."""

import threading
from pathlib import Path

from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.manifest import MANIFEST, Manifest
from pipeline.portable import PortableStage
from pipeline.queries import answers, query_of
from pipeline.stage import Artifact
from pipeline.verified_folder import VerifiedFolder

_turn = threading.Lock()
"""The server answers in threads, and a stage need not expect that."""


class StageModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        folder = Folder.at(Path(context.artifacts["stage"]))
        self._stage = PortableStage.model_validate_json(folder.read("stage.json")).build()
        manifest = Manifest.model_validate_json(folder.read(MANIFEST))
        self._artifact = Artifact(VerifiedFolder.for_attempt(folder, is_in_store=False), manifest.result)
        self._columns = list(self._stage.input_example(self._artifact))
        self._options = (context.model_config or {}).get("with", {})
        self._optional_columns = self._stage.get_optional_columns(self._artifact, self._options)
        self._rejected_columns = self._stage.get_rejected_columns(self._artifact, self._options)

    # MLflow would take a type hint for the signature, and the columns differ from stage to stage.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        # pandas fills the columns that a row omits with NaN.
        rows = model_input.astype(object).where(model_input.notna(), None).to_dict("records")
        try:
            queries = [
                query_of(row, self._columns, f"row {number}", self._optional_columns, self._rejected_columns)
                for number, row in enumerate(rows, 1)
            ]
            with _turn:
                return [one.data for one in answers(self._stage, self._artifact, queries, self._options)]
        except UserError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None


set_model(StageModel())
