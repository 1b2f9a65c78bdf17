"""The models fitted on the start page. Each is the output of a workspace job, and has that job's ID."""

import gc
import threading
from functools import partial

from fastapi import HTTPException

from nearkin._serve import executors
from nearkin._serve.fit_plan import FitRequest, fit_and_save
from nearkin._serve.jobs import Job
from nearkin._serve.served_model import ModelHolder, ServedModel
from nearkin._serve.uploads import Upload
from nearkin._serve.workspace import JobEntry, Workspace, describe_expiry

MODEL_SUFFIX = ".nearkin"
MAX_LOADED_MODELS = 3  # The others stay on disk, and are loaded again on request.


class FittedModels(ModelHolder):
    """The models in `workspace`. The current one, which serves requests that name none, is the latest."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self._loaded_models: dict[str, ServedModel] = {}
        self._lock = threading.RLock()

    def start_fit(self, upload: Upload, fit_request: FitRequest) -> JobEntry:
        """Start a job that fits a model to `upload`. Raises as `Workspace.start_job` does."""

        def open_model(job: Job) -> None:
            with self._lock:
                self._load_model(job.id)
                self._update_current()

        return self.workspace.start_job(
            upload,
            partial(fit_and_save, upload, fit_request),
            open_model,
            suffix=MODEL_SUFFIX,
            description=f"predicts {fit_request.target}"
            + (f", comparables: {fit_request.comparables}" if fit_request.comparables else ""),
            form_url=fit_request.build_url(upload),
        )

    def list_models(self) -> list[JobEntry]:
        """Return the finished fits, newest first."""
        return [entry for entry in self.workspace.list_jobs("done") if entry.name.endswith(MODEL_SUFFIX)]

    def require_entry(self, model_id: str | None) -> JobEntry:
        """Return the finished fit with `model_id`, or that of the current model if None. Raises HTTP 410 or 503."""
        entry = self.workspace.find_job(model_id or self.require_model().id)
        if entry is None or entry not in self.list_models():
            raise HTTPException(410, describe_expiry("model") + " If you downloaded it, run: nearkin serve MODEL")
        return entry

    async def get_model(self, model_id: str | None) -> ServedModel:
        """Return the model with `model_id`, or the current model if None. Raises HTTP 410 if it has expired."""
        if not model_id:
            return self.require_model()
        self.require_entry(model_id)
        return self._loaded_models.get(model_id) or await executors.BATCH.run(self._load_model, model_id)

    def delete_entry(self, entry_id: str) -> None:
        """Delete a workspace entry. If it is the current model, the latest remaining model becomes current."""
        with self._lock:
            self.workspace.delete_entry(entry_id)
            self._loaded_models.pop(entry_id, None)
            self._update_current()

    def _update_current(self) -> None:
        """Make the most recently started fit current, among those that are done, or loaded and about to be done."""
        model_ids = {*self._loaded_models, *(entry.job.id for entry in self.list_models())}
        job_ids = (entry.job.id for entry in self.workspace.list_jobs("running", "done"))
        self.current = next((self._load_model(job_id) for job_id in job_ids if job_id in model_ids), None)

    def _load_model(self, model_id: str) -> ServedModel:
        """Return the model with `model_id`, loading it if necessary in place of the least recently used one."""
        with self._lock:
            if (entry := self.workspace.find_job(model_id)) is None:
                raise HTTPException(410, describe_expiry("model"))
            if model_id not in self._loaded_models:
                self._unload_models()
                self._loaded_models[model_id] = ServedModel.from_file(entry.job.output_path, entry.name, model_id)
            return self._loaded_models[model_id]

    def _unload_models(self) -> None:
        """Keep the current model and the most recently used ones in memory, `MAX_LOADED_MODELS - 1` in all."""
        entries = [
            entry for entry in self.workspace.list_jobs("running", "done") if entry.job.id in self._loaded_models
        ]
        entries.sort(key=lambda entry: (self._loaded_models[entry.job.id] is self.current, entry.last_used))
        kept_ids = [entry.job.id for entry in entries[::-1][: MAX_LOADED_MODELS - 1]]
        self._loaded_models = {model_id: self._loaded_models[model_id] for model_id in kept_ids}
        gc.collect()  # A model's arrays are large, and reference cycles may keep them alive.
