"""Train one model, from a job to a checkpoint and its scores."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import tqdm

from apmg_fast import archive, ranks
from apmg_fast.data.batches.loading import Clips, decode
from apmg_fast.data.batches.sampling import IdentitySampler, Sampler
from apmg_fast.data.images import FrameError
from apmg_fast.data.records import Dataset, identities
from apmg_fast.data.site import Site
from apmg_fast.devices import pick_device
from apmg_fast.errors import BackendError, DivergedError, StoppedError
from apmg_fast.files import interpreting, read_json, write_json
from apmg_fast.metrics.intervals import PAIRED
from apmg_fast.models.base import VideoModel
from apmg_fast.models.checkpoint import FILE_NAME, Checkpoint, load_checkpoint, on_host, save_checkpoint
from apmg_fast.models.config import APMGConfig
from apmg_fast.models.factory import create_model, outline
from apmg_fast.models.weights import require_sound
from apmg_fast.ops.backends import device_refusal
from apmg_fast.ops.diagnosis import verdicts_used
from apmg_fast.outputs import require_space
from apmg_fast.retrieval.embedder import Embedder
from apmg_fast.retrieval.evaluation import COLLAPSED, evaluate_dataset, without_trained_identities
from apmg_fast.training import run_folder
from apmg_fast.training.fine_tuning import take_weights, with_inherited_frames
from apmg_fast.training.learner import Learner, prefixed, rate_factor, under
from apmg_fast.training.logs import Log, plot_run
from apmg_fast.training.settings import Job
from apmg_fast.training.splits import Splits, read_splits

_MAX_UNCHECKED_STEPS = 50  # reading a loss waits for the GPU, so losses are checked in bunches
_COPIES_SAVED = 3  # of the weights, at the least: the checkpoint, and the state with its momentum
_log = logging.getLogger(__name__)

Batch = TypeVar("Batch")


@dataclass
class Progress:
    """With the learner's state, all that resuming needs: random numbers depend only on seed and step."""

    step: int = 0
    epoch_losses: list[float] = field(default_factory=list)
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Any] | None = None  # the best validation so far


@contextlib.contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM instead of dying in the middle of a step."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _next_on_all_ranks(batches: Iterator[Batch]) -> Batch:
    """One rank's bad frame stops every rank before the step, in which the others would wait for it."""
    failure = None
    try:
        batch = next(batches)
    except FrameError as error:
        failure = error
    if failure := ranks.first_error(failure):
        raise failure
    return batch


def new_model(job: Job, cameras: int, pretrained: bool) -> VideoModel:
    """`pretrained` is false where the weights are about to be replaced."""
    config = job.config.values() | ({"cameras": cameras} if isinstance(job.config, APMGConfig) else {})
    weights = job.execution.backbone_weights if pretrained else None
    download = job.training.pretrained and pretrained
    return create_model(job.model, download, job.execution.backend, backbone_weights=weights, **config)


class Run:
    """Learns from identities. Another objective overrides `_sampler`, `_criterion` and `_begin_epoch`."""

    camera_embeddings = True

    def __init__(self, job: Job, splits: Splits, folder: Path, device: torch.device) -> None:
        self.job, self.splits, self.folder, self.device = job, splits, folder, device
        training = job.training
        people, clips = training.identities_per_batch, training.clips_per_identity
        if people * clips % ranks.count():
            raise ValueError(f"the batch of {people} x {clips} clips does not divide among {ranks.count()} ranks")
        self.sampler = self._sampler()
        self.site = Site.of(splits.contents, splits.train, splits.held, splits.test.test if splits.test else ())
        self.steps = training.epochs * self.sampler.steps_per_epoch
        self.progress = Progress()
        self.best_model: VideoModel | None = None

        resuming = (folder / run_folder.STATE).exists()
        if ranks.any_rank(resuming) != resuming:
            raise ValueError(f"rank {ranks.index()} cannot see the saved state; all machines must share {folder}")
        torch.manual_seed(training.seed)
        model = self._model(resuming)
        self.learner = Learner(model, self._criterion(model), training, job.execution, device)
        if resuming:
            self._restore()

    def _sampler(self) -> Sampler:
        training = self.job.training
        people, clips = training.identities_per_batch, training.clips_per_identity
        return IdentitySampler(self.splits.train, people, clips, training.frames, training.seed)

    def _model(self, resuming: bool) -> VideoModel:
        job, cameras = self.job, len(self.site.cameras)
        if job.own and job.own.model:
            return job.own.model_for(cameras)
        source = load_checkpoint(Path(job.execution.from_checkpoint)) if job.execution.from_checkpoint else None
        if source:
            self.site = with_inherited_frames(self.site, source.site)
            if self.splits.test:  # refuses a leak before the work
                without_trained_identities(self.splits.test, source.site, self.splits.contents)
        model = new_model(job, cameras if self.camera_embeddings else 0, pretrained=not resuming and not source)
        if source and not resuming:
            take_weights(model, source)
        return model

    def _criterion(self, model: VideoModel) -> nn.Module:
        own = self.job.own
        return own.criterion() if own and own.loss else model.criterion(len(identities(self.splits.train)))

    def _begin_epoch(self) -> None:
        """Whatever this changes must be in the learner's state."""

    def _restore(self) -> None:
        path = self.folder / run_folder.STATE
        tensors, header = archive.read(path, "training state")
        require_sound(path, under("objective", tensors))
        with interpreting(path):
            self.learner.load_state(tensors, header["scaler"])
            self.progress = Progress(**header["progress"])
            if not 0 <= self.progress.step <= self.steps:
                raise ValueError(f"it is at step {self.progress.step} of {self.steps}")
            if self.progress.best is not None:
                self.best_model = copy.deepcopy(self.learner.result)
                self.best_model.load_state_dict(under("best", tensors))

    def _checkpoint(self, model: VideoModel) -> Checkpoint:
        job = self.job
        settings = job.training.values() | job.sampling.values() | job.scoring.values()
        return Checkpoint(
            job.own.stored(model) if job.own else model, self.site, settings, (self.progress.step, self.steps)
        )

    def _save(self) -> None:
        if not self.learner.is_finite():
            raise DivergedError(f"the weights are NaN or infinite after step {self.progress.step}", self.folder)
        if ranks.is_first():
            tensors, scaler = self.learner.state()
            if self.best_model is not None:
                tensors |= prefixed("best", self.best_model.state_dict())
            # The state goes first: it can make the checkpoint again, and a checkpoint alone cannot be resumed.
            header = {"scaler": scaler, "progress": dataclasses.asdict(self.progress)}
            archive.write(self.folder / run_folder.STATE, "training state", on_host(tensors), header, save_file)
            save_checkpoint(self.folder / FILE_NAME, self._checkpoint(self.best_model or self.learner.result))

    def _embedder(self, model: VideoModel) -> Embedder:
        machine = dataclasses.replace(self.job.execution, precision="auto")  # as `evaluate` will
        return Embedder(self._checkpoint(model), self.job.sampling, machine)

    def _score(self, model: VideoModel, dataset: Dataset, known: dict[str, str] | None = None) -> dict[str, Any]:
        ranks.copy_from_first(model.buffers())  # batch-norm statistics differ by rank, and the first one's are saved
        return evaluate_dataset(self._embedder(model), dataset, self.job.scoring, self.splits.contents, known)

    def _requests(self, steps: range) -> Iterator[tuple[Clips, tuple[list[int], list[int]]]]:
        for step in steps:
            batch = self.sampler.batch(step)
            size = len(batch) // ranks.count()
            share = batch[ranks.index() * size :][:size]
            clips = [[tracklet.path(index) for index in frames] for _, tracklet, frames in share]
            cameras = self.site.camera_indices(tracklet.camera for _, tracklet, _ in share)
            yield clips, (cameras, [label for label, _, _ in batch])

    def _check(self, readings: list[Tensor]) -> None:
        losses, spreads = torch.stack(readings).T.tolist()
        readings.clear()
        for step, loss in enumerate(losses, self.progress.step - len(losses) + 1):
            if not np.isfinite(loss):
                raise DivergedError(f"the loss is {loss} at step {step}", self.folder)
        if max(spreads) < COLLAPSED:
            raise DivergedError(f"the embeddings have collapsed to one point by step {self.progress.step}", self.folder)
        self.progress.epoch_losses += losses

    def _end_epoch(self) -> dict[str, float]:
        progress, training, per_epoch = self.progress, self.job.training, self.sampler.steps_per_epoch
        epoch, rate = progress.step // per_epoch, rate_factor(training, progress.step - 1, per_epoch)
        loss = float(np.mean(progress.epoch_losses))
        record = {"epoch": epoch, "step": progress.step, "loss": loss, "learning_rate": rate * training.learning_rate}
        if self.splits.validation and (epoch % training.validate_every == 0 or epoch == training.epochs):
            scores = self._score(
                self.learner.result, self.splits.validation, {name: name for name in self.site.cameras}
            )
            record |= {"validation_mAP": scores["mAP"], "validation_rank1": scores["rank1"]}
            if progress.best is None or scores["mAP"] >= progress.best["mAP"]:
                progress.best = {"epoch": epoch, **{name: scores[name] for name in PAIRED}}
                self.best_model = copy.deepcopy(self.learner.result)
        progress.epoch_losses = []
        progress.history.append(record)
        return record

    def _take_steps(self, steps: range, readings: list[Tensor]) -> None:
        job, progress, per_epoch = self.job, self.progress, self.sampler.steps_per_epoch
        saved_at = -float("inf")
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(_deferring_signals())
            log = Log(self.folder, progress.history, progress.step) if ranks.is_first() else None
            batches = decode(
                self._requests(steps), job.config.height, job.config.width, self.device, job.execution.workers
            )
            stack.enter_context(contextlib.closing(batches))
            pause = 0.2 if sys.stderr.isatty() else 15  # a log file gets a line now and then
            bar = tqdm(
                desc="training", total=steps.stop, initial=steps.start, unit="step", mininterval=pause, disable=not log
            )
            stack.enter_context(bar)

            for step in steps:
                if step % per_epoch == 0:
                    self._begin_epoch()
                frames, (cameras, labels) = _next_on_all_ranks(batches)
                torch.manual_seed(np.random.SeedSequence([job.training.seed, step, ranks.index()]).generate_state(1)[0])
                readings.append(self.learner.step(frames, cameras, labels, rate_factor(job.training, step, per_epoch)))
                progress.step = step + 1
                bar.update()

                stopping, epoch_over = ranks.any_rank(bool(signals)), progress.step % per_epoch == 0
                if stopping or epoch_over or len(readings) == _MAX_UNCHECKED_STEPS:
                    self._check(readings)
                if epoch_over:
                    record = self._end_epoch()
                    bar.set_postfix(epoch=record["epoch"], loss=record["loss"], refresh=False)
                    if log:
                        log.add(record)
                due = epoch_over and ranks.any_rank(time.monotonic() - saved_at >= job.execution.save_seconds)
                if stopping or (due and progress.step < steps.stop):
                    self._save()
                    saved_at = time.monotonic()
                if stopping:
                    raise StoppedError(progress.step, signals[0] if signals else signal.SIGTERM)
            self._save()

    def fit(self) -> None:
        progress, start = self.progress, self.progress.step
        if progress.epoch_losses and start % self.sampler.steps_per_epoch == 0:
            self._end_epoch()  # whose validation met a bad frame
        readings: list[Tensor] = []
        try:
            self._take_steps(range(start, self.steps), readings)
        except FrameError:
            if readings:
                self._check(readings)
            if progress.step > start:
                self._save()
            raise

    def finish(self) -> dict[str, Any]:
        model = self.best_model or self.learner.result
        if model is not self.learner.objective.model:  # a caller may hold that one
            self.learner.objective.model.load_state_dict(model.state_dict())
        metrics = self._score(model, self.splits.test) if self.splits.test else {}
        if self.progress.best is not None:
            metrics["validation"] = self.progress.best
        if ranks.is_first():
            plot_run(self.folder, self.progress.history, metrics)
            if verdicts := verdicts_used():
                write_json(self.folder / run_folder.KERNELS, verdicts)
            write_json(self.folder / run_folder.METRICS, metrics)
            (self.folder / run_folder.STATE).unlink()
        return metrics


def require_runnable(job: Job, device: torch.device) -> None:
    """Refuse a backend or a model's settings that cannot work, before any data is read."""
    if job.objective == "identities" and not job.training.epochs:
        raise ValueError("epochs must be at least 1, got 0")
    if reason := device_refusal(job.execution.backend, device):
        raise BackendError(f"backend {job.execution.backend!r} cannot run: {reason}")
    outline(job.model, job.execution.backend, **job.config.values())


def train(
    job: Job, folder: Path, resume: bool = False, splits: Splits | None = None, kind: type[Run] = Run
) -> dict[str, Any]:
    """Run `job` in `folder` and return the contents of its metrics.json. Resuming a finished run only reads that.
    `splits` are the job's, if they have been read."""
    device = pick_device(job.execution.device)
    require_runnable(job, device)
    with ranks.joined(device), contextlib.ExitStack() as stack:
        splits = splits or read_splits(job)
        metrics = folder / run_folder.METRICS
        if ranks.is_first() and not metrics.exists():
            stack.enter_context(run_folder.claim(folder))
        lost = run_folder.require_usable(folder, job, splits, resume)
        if metrics.exists():
            return read_json(metrics)
        run = kind(job, splits, folder, device)  # waits for all ranks, so that none sees the folder change
        if ranks.is_first():
            weights = sum(tensor.nbytes for tensor in run.learner.result.state_dict().values())
            require_space(folder / FILE_NAME, _COPIES_SAVED * weights)
            run_folder.record(folder, job, splits)
            if lost:
                _log.warning("going on without %d training frames that were deleted since the run began", lost)
        try:
            run.fit()
            return run.finish()
        except FrameError as error:
            raise FrameError(
                f"{error}. No step is lost: replace the frame, or delete it and any row for it in a manifest, "
                f"and go on from step {run.progress.step} with --resume. "
                "`apmg-fast data check` lists all such frames"
            ) from error
