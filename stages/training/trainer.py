"""The training loop. Every rank runs it, inside a `torch.distributed` process group."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

from pipeline.errors import UserError
from stages.models.backend_config import apply_backend
from stages.models.static_shapes import BatchShape, get_batch_shape
from stages.training.checkpoints import (
    Checkpoint,
    CheckpointContents,
    TrainerState,
    find_checkpoints,
    find_latest_intact,
    load_step,
)
from stages.training.deepspeed_engine import Engine
from stages.training.execution_plan import plan_execution
from stages.training.forward_runner import MetricAccumulator, evaluate_steps
from stages.training.launcher import TrainingContext, TrainingResult
from stages.training.loader import Loader, MicroBatch
from stages.training.samplers import EvaluationSampler, count_rows, sample_rows
from stages.training.spec import TrainingSpec
from stages.training.throughput import compute_throughput, measure_peak_memory

DEFAULT_VALIDATION_COUNT = 5
MAX_CHECKPOINT_TIME_FRACTION = 0.02
"""Applies unless the user sets a checkpoint interval."""
RESENT_POINT_COUNT = 500


def train(context: TrainingContext, spec: TrainingSpec) -> TrainingResult:
    """Train from the latest intact checkpoint, or else from the start, and save the model to the output directory."""
    if context.options.patience and spec.validation_source is None:
        raise UserError("`patience` watches validation rows, and there are none; hold some out with `split`")
    trainer = Trainer(context, spec)
    try:
        trainer.start_engine()
        result = trainer.run()
    except torch.OutOfMemoryError as error:
        raise UserError(trainer.describe_out_of_memory()) from error
    except Exception as error:
        if not trainer.plan.backend.is_compiler_error(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"`torch.compile` failed ({cause}); set `resources.compile: false`") from error
    trainer.engine.module.destroy()  # its hooks would keep the model alive beside the next seed's
    return result


class Trainer:
    """One rank's state in a run."""

    def __init__(self, context: TrainingContext, spec: TrainingSpec) -> None:
        self.context = context
        self.spec = spec
        self.options = context.options
        self.is_main_process = dist.get_rank() == 0
        self.step_count = spec.step_count
        # Control decisions use a CPU group, so that no step waits for a GPU.
        self.cpu_process_group = (
            cast(dist.ProcessGroup, dist.new_group(backend="gloo")) if context.gpu_fraction else None
        )
        self.plan = plan_execution(context, spec, self.cpu_process_group)
        self.device = self.plan.backend.device
        self.notes = list(self.plan.backend.fallbacks)
        self.state = TrainerState()
        self.compiled_shapes: set[tuple[int, BatchShape]] = set()
        self.validation_rows = None
        if spec.validation_source is not None:
            self.validation_rows = sample_rows(spec.validation_source, self.options.validation_rows)

    def start_engine(self) -> None:
        """Initialize DeepSpeed, from the latest intact checkpoint if there is one."""
        model = self.spec.model
        plan = self.plan
        latest = self._load_latest_checkpoint()
        if latest:
            model.load_state_dict(latest[1].weights)
        apply_backend(model, plan.backend, has_few_shapes=self.spec.is_pretraining)
        accumulation_steps = len(plan.micro_batch_ranges)
        self.engine = Engine(
            model, self.options, self.spec.muon, self.device, accumulation_steps, plan.uses_cuda_graphs
        )
        if latest:
            checkpoint, contents = latest
            self.state = contents.trainer_state
            self.engine.load_optimizer_state(contents.optimizer_state)
            for start, stop in plan.micro_batch_ranges:
                if (memory := checkpoint.load_memory(start, stop)) is not None:
                    self.engine.runner.memories[start] = memory.to(self.device.torch_device, self.device.dtype)
            self.notes.append(f"Resumed from the checkpoint of step {self.state.step}.")
            self._resend_history()
        self.checkpoint_step = self.state.step
        self.checkpoint_time = time.monotonic()
        self.checkpoint_seconds = 0.0

    def run(self) -> TrainingResult:
        """Take the remaining steps, and save the model."""
        spec = self.spec
        options = self.options
        state = self.state
        reporter = self.context.reporter
        self._update_step_count(state.seconds)
        stop_step = sys.maxsize if options.minutes else self.step_count
        if self._should_stop_early() or state.step >= self.step_count:
            stop_step = state.step
        loader = self.plan.build_loader(spec)
        metrics = MetricAccumulator()
        interval_start = time.monotonic()
        for step, micro_batches in loader.iterate_steps(state.step, stop_step):
            if not spec.sampler.is_continuation(step):
                self.engine.runner.memories.clear()
            learning_rate = spec.learning_rate * options.get_lr_multiplier(step, self.step_count)
            self.engine.optimizer.set_schedule(
                step, learning_rate, options.get_unfrozen_fraction(step, self.step_count)
            )
            update_start = time.monotonic()
            self.engine.update(micro_batches, step, self.context.seed, metrics)
            if options.minutes and self.plan.backend.is_compiled and self._has_new_shape(micro_batches):
                state.startup_seconds += time.monotonic() - update_start
            state.step = step + 1
            self._update_step_count(state.seconds + time.monotonic() - interval_start)
            if self.is_main_process:
                reporter.progress(f"training {self.context.name}".strip(), state.step, self.step_count)

            is_last = state.step == self.step_count
            should_validate = self._is_validation_due() and not is_last
            is_stop_requested, is_checkpoint_due = self._reduce_max(reporter.should_save(), self._is_checkpoint_due())
            should_save = bool(is_stop_requested or is_checkpoint_due)
            if not (is_last or should_validate or should_save or state.step % options.log_steps == 0):
                continue
            self._log_interval(metrics, learning_rate, interval_start, loader.wait_seconds)
            if should_validate:
                self._validate()
            is_finished = is_last or self._should_stop_early()
            if should_save or self._find_best_step() == state.step or (is_finished and self.context.has_next_seed):
                self._save_checkpoint()
            if is_stop_requested:
                reporter.saved()
            if is_finished:
                break
            metrics = MetricAccumulator()
            loader.wait_seconds = 0.0
            interval_start = time.monotonic()
        return self._finish()

    def describe_out_of_memory(self) -> str:
        """Return the error message for an exhausted GPU, with the options that are left to change."""
        resources = self.options.resources
        micro_batch_size = self.plan.micro_batch_size
        remedies = []
        if micro_batch_size > 1:
            remedies.append(f"`resources.micro_batch_size: {micro_batch_size // 2}`, which gives the same update")
        if not resources.activation_checkpointing:
            remedies.append("`resources.activation_checkpointing: true`")
        if not resources.offload:
            remedies.append("`resources.zero: 2` with `resources.offload: true`")
        advice = f"Set {'; or '.join(remedies)}" if remedies else "Use a smaller model or a shorter `length`"
        return f"the {self.device.name} ran out of memory at a `micro_batch_size` of {micro_batch_size}. {advice}"

    def _load_latest_checkpoint(self) -> tuple[Checkpoint, CheckpointContents] | None:
        latest = None
        if self.is_main_process:
            latest, notes = find_latest_intact(self._find_checkpoints(), self.spec.model, self.spec.monitored_metric)
            self.notes += notes
        selected = [latest[0] if latest else None]
        dist.broadcast_object_list(selected, group=self.cpu_process_group)
        (checkpoint,) = selected
        if checkpoint and not latest:
            latest = checkpoint, checkpoint.load(self.spec.model)
        return latest

    def _resend_history(self) -> None:
        """The points just before a checkpoint may have been lost with their process. The tracker drops duplicates."""
        for name, points in self.state.history.items() if self.is_main_process else ():
            for step, value in points[-RESENT_POINT_COUNT:]:
                self.context.log_metrics(step, {name: value})

    def _has_new_shape(self, micro_batches: Sequence[MicroBatch]) -> bool:
        """Whether any rank has just compiled for a shape that its process had not seen. It is a collective."""
        shapes = {(micro.row_count, get_batch_shape(micro.batch.sequences)) for micro in micro_batches}
        (has_new_shape,) = self._reduce_max(not shapes <= self.compiled_shapes)
        self.compiled_shapes |= shapes
        return bool(has_new_shape)

    def _update_step_count(self, seconds: float) -> None:
        """With `minutes`, extrapolate the run's length from its speed, so that the schedule follows the clock."""
        state = self.state
        if state.step == 1:  # left out of the budget, like compilation, because it would shorten the warmup
            state.startup_seconds = seconds
        elif self.options.minutes and state.step:
            # Rank 0's clock, because that is the one that a checkpoint stores.
            (elapsed,) = self._reduce_max(seconds - state.startup_seconds if self.is_main_process else 0.0)
            self.step_count = math.ceil(state.step * max(1.0, 60 * self.options.minutes / max(elapsed, 1e-3)))

    def _is_validation_due(self) -> bool:
        last_step, _ = self.state.history.get("validation_loss", [(0, 0.0)])[-1]
        interval = self.options.validation_steps or self._get_default_validation_steps()
        return self.validation_rows is not None and self.state.step - last_step >= interval

    def _get_default_validation_steps(self) -> int:
        if not self.options.patience:
            return max(50, math.ceil(self.step_count / DEFAULT_VALIDATION_COUNT))
        steps_per_epoch = count_rows(self.spec.source) / self.spec.batch_size
        return max(10, math.ceil(min(steps_per_epoch, self.step_count / (2 * DEFAULT_VALIDATION_COUNT))))

    def _find_best_step(self) -> int | None:
        return self.state.find_best_step(self.spec.monitored_metric)

    def _should_stop_early(self) -> bool:
        """Whether `patience` validations have passed since the best one. Those during the warmup do not count."""
        since_step = max(self._find_best_step() or 0, self.options.warmup * self.step_count)
        validation_count = sum(step > since_step for step, _ in self.state.history.get("validation_loss", []))
        return validation_count >= (self.options.patience or math.inf)

    def _finish(self) -> TrainingResult:
        spec = self.spec
        state = self.state
        output_directory = self.context.output_directory
        self._require_finite(self.engine.has_finite_weights())
        if not self._should_stop_early():
            self._validate()
        weights = self.engine.gather_weights()
        saved_step = state.step
        best_step = self._find_best_step()
        if self.is_main_process and best_step is not None and best_step != state.step:
            best_weights = load_step(self._find_checkpoints(), best_step, spec.model).weights
            if self.options.patience:
                weights = best_weights
                saved_step = best_step
                self.notes.append(
                    f"Stopped at step {state.step} of {self.step_count}, and kept the model of step {best_step}."
                )
            else:
                spec.save(output_directory / "best", best_weights, best_step)
                self.notes.append(
                    f"The validation {spec.monitored_metric} was best at step {best_step}; that model is in best/."
                )
        if self.is_main_process:
            spec.save(output_directory, weights, saved_step)
        metrics = state.get_validation_metrics(saved_step)
        if state.seconds:
            metrics["tokens_per_second"] = state.token_count / state.seconds
        return TrainingResult(metrics, state.history, state.step, state.token_count, self.notes, self._describe_run())

    def _describe_run(self) -> dict[str, Any]:
        spec = self.spec
        optimizer = "muon" if spec.muon else "adamw"
        values = {"optimizer": optimizer, "learning_rate": spec.learning_rate, "batch_size": spec.batch_size}
        return values | {"steps": self.state.step, "workers": dist.get_world_size(), **self.plan.describe()}

    def _log_interval(
        self, metrics: MetricAccumulator, learning_rate: float, start: float, wait_seconds: float
    ) -> None:
        """Log the steps since the time `start`. Memory and waiting are those of the worst rank."""
        metrics = metrics.reduce_across_ranks(self.cpu_process_group)
        seconds = time.monotonic() - start  # only now has the GPU finished
        values = metrics.compute_means()
        self._require_finite(all(map(math.isfinite, values.values())) and not self.engine.module.skipped_steps)
        self.state.token_count += metrics.counts["tokens"]
        self.state.seconds += seconds
        peak_memory, wait_fraction = self._reduce_max(measure_peak_memory(self.device), wait_seconds / seconds)
        values |= {"learning_rate": learning_rate, "gradient_norm": self.engine.get_gradient_norm()}
        values |= compute_throughput(metrics, seconds, self.device, dist.get_world_size())
        values |= {"peak_memory_bytes": peak_memory, "data_wait_fraction": wait_fraction}
        self._record_metrics("train", values)

    def _validate(self) -> None:
        if self.spec.validation_source is None:
            return
        sampler = EvaluationSampler(self.validation_rows, self.spec.batch_size)
        loader = Loader(self.spec.validation_source, sampler, self.plan.micro_batch_ranges, self.device)
        with self.plan.backend.run_eagerly():
            metrics = evaluate_steps(self.engine.module, loader, sampler.step_count)
        self._record_metrics("validation", metrics.reduce_across_ranks(self.cpu_process_group).compute_means())

    def _record_metrics(self, split: str, values: Mapping[str, float]) -> None:
        named_values = {f"{split}_{name}": value for name, value in values.items()}
        for name, value in named_values.items():
            self.state.history.setdefault(name, []).append((self.state.step, value))
        if self.is_main_process:
            self.context.log_metrics(self.state.step, named_values)

    def _save_checkpoint(self) -> None:
        self._require_finite(self.engine.has_finite_weights())
        start = time.monotonic()
        work_directory = self.context.work_directory
        checkpoint = Checkpoint.for_step(work_directory, self.state.step)
        if self.is_main_process:
            for name in checkpoint.directory.names():  # left by an interrupted save, perhaps with another world size
                checkpoint.directory.delete(name)
        dist.barrier(self.cpu_process_group)
        checkpoint.save_memories(self.engine.runner.memories)
        contents = CheckpointContents(self.state, self.engine.gather_weights(), self.engine.gather_optimizer_state())
        dist.barrier(self.cpu_process_group)
        if self.is_main_process:
            checkpoint.commit(self.spec.model, contents)
            # A checkpoint of a later step is one that the resume skipped as corrupt.
            earlier = [item for item in find_checkpoints([work_directory]) if item.step <= checkpoint.step]
            for expired in earlier[: -self.options.checkpoints_kept]:
                if expired.step != self._find_best_step():
                    expired.directory.remove()
        dist.barrier(self.cpu_process_group)
        self.checkpoint_step = self.state.step
        self.checkpoint_time = time.monotonic()
        self.checkpoint_seconds = self.checkpoint_time - start

    def _require_finite(self, is_finite: bool) -> None:
        if not is_finite:
            kept = f" The checkpoint of step {self.checkpoint_step} is kept." if self.checkpoint_step else ""
            raise UserError(
                f"training diverged by step {self.state.step}: the loss or its gradient is not finite. "
                f"Set `learning_rate` below {self.spec.learning_rate:g}, or a longer `warmup`.{kept}"
            )

    def _find_checkpoints(self) -> list[Checkpoint]:
        return find_checkpoints([self.context.work_directory, *self.context.previous_work_directories])

    def _is_checkpoint_due(self) -> bool:
        step_interval = self.options.checkpoint_steps
        minutes = self.options.checkpoint_minutes
        seconds = 60 * minutes if minutes else max(60, self.checkpoint_seconds / MAX_CHECKPOINT_TIME_FRACTION)
        is_step_due = bool(step_interval and self.state.step % step_interval == 0)
        return is_step_due or time.monotonic() - self.checkpoint_time > seconds

    def _reduce_max(self, *values: float) -> list[float]:
        """Return each value's maximum over the ranks. It is a collective."""
        if dist.get_world_size() == 1:
            return list(values)
        maxima = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(maxima, dist.ReduceOp.MAX, group=self.cpu_process_group)
        return maxima.tolist()
