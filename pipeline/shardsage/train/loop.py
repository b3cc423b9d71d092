"""The training loop. It runs in every trainer, and knows torch's process group but not Ray."""

import math
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import torch

from shardsage import meter, storage
from shardsage.errors import JobError
from shardsage.nn import tensors
from shardsage.nn.card import ROSTER, Epoch, ModelCard, TrainConfig
from shardsage.nn.device.columns import features_on
from shardsage.nn.network import Network
from shardsage.nn.tensors import choose_precision
from shardsage.sampling.batch import StoredFeatures
from shardsage.store.native import ARRAY_TYPES
from shardsage.store.reader import Reader
from shardsage.tasks.scoring import merit
from shardsage.train.checkpoint import Position, State
from shardsage.train.feeding import DeviceSteps
from shardsage.train.gradients import data_parallel
from shardsage.train.optimizer import AdamW
from shardsage.train.plan import Plan, merits
from shardsage.train.prefetch import prefetched
from shardsage.train.process_group import ProcessGroup
from shardsage.train.replay import Replay
from shardsage.train.start import first_network
from shardsage.train.step import Objective, Step
from shardsage.train.validation import Validator

STEPS_BETWEEN_REPORTS = 20
_CPU = torch.device("cpu")
_CHECKPOINT_ID_BYTES = 256 << 20  # a trainer with more id vectors saves them less often, in proportion
_FINAL_RATE = 0.01  # of the peak
_TREND_LUCK = (
    0.05  # the share by which a score on one stretch of a log moves with which hits it happens to hold
)


@dataclass
class Throughput:
    """Of this call alone, not of the run that it resumed."""

    first_step: int
    precision: str
    device: str
    step: int = 0
    examples: int = 0
    seconds: float = 0  # in steps, waiting for batches included
    waiting: float = 0
    scores: dict[str, float] = field(default_factory=dict)  # of the last epoch
    counts: dict[str, int] = field(default_factory=dict)  # of all trainers' meters


def learning_rate(train_config: TrainConfig, step: int, steps: int) -> float:
    warm = math.ceil(train_config.warmup * steps)
    if step < warm:
        return train_config.learning_rate * (step + 1) / warm
    done = (step - warm) / max(1, steps - warm)
    cosine = _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * done)) / 2
    return (
        train_config.learning_rate
        * {"constant": 1, "cosine": cosine, "exponential": _FINAL_RATE**done}[train_config.schedule]
    )


def _penalties(network: Network, train_config: TrainConfig) -> list[tuple[torch.Tensor, float]]:
    """They go into the gradient, since Adam alone moves a rare word's weights as fast as a common one's."""
    of_neighbors = set(network.neighbor_weights)
    each = (
        (own, train_config.l2 + train_config.neighbor_l2 * (own in of_neighbors))
        for own in network.parameters()
    )
    return [(weight, penalty) for weight, penalty in each if penalty]


class Trainer:
    def __init__(self, plan: Plan, reader: Reader, device: torch.device = _CPU, threads: int = 1) -> None:
        self.plan, self.reader, self.process_group = plan, reader, ProcessGroup.current()
        self.train_config = train_config = plan.config.train
        precision = max(
            self.process_group.gather(choose_precision(plan.precision, device))
        )  # fp32 unless all have bf16
        self.network = first_network(plan, reader, self.process_group).to(device)
        stored = StoredFeatures(plan.training.inputs, ARRAY_TYPES[precision], plan.training.coarse)
        features = (
            stored
            if tensors.has_kernels(device)
            else features_on(device, stored, reader, plan.training.part_rows)
        )
        self.objective = Objective(plan.config, plan.training, self.network, features)
        self.device_steps = DeviceSteps.find(plan, self.objective, reader, self.process_group)
        # Beside a GPU the CPUs have nothing to do but sample.
        self._samplers = reader.threads if device.type == "cpu" else max(2, threads, reader.threads)
        if self._samplers == threads == 1 < self.process_group.size:  # a thread would only share the one CPU
            self._samplers = 0
        optimizer = AdamW(self.network.parameters(), train_config.weight_decay)
        self._penalties = _penalties(self.network, train_config)
        self.state = State(self.network, optimizer, Position(), {}, self.process_group)
        self.state.restore(plan.output.checkpoints)
        self.loss = data_parallel(self.objective, self.process_group)
        replays = self.device_steps and device.type == "cuda" and self.process_group.size == 1
        self._replay = Replay(device) if replays else None
        self._validator = None
        if plan.validation and len((validation := plan.validation.draw(reader)).nodes):
            self._validator = Validator(
                plan.config, plan.validation, validation, stored.dtype, reader, self.process_group
            )
        self.throughput = Throughput(self.state.position.step, precision, device.type)
        self._saved_at = time.monotonic()

    def run(self, report: Callable[[Throughput], None] = lambda _: None) -> Throughput:
        """Train to the end, and write the model."""
        plan, position, throughput = self.plan, self.state.position, self.throughput
        loss = torch.zeros((), device=self.network.device)
        if plan.may_keep_start and not position.step:
            scores = self._scores()
            position.start = Epoch(epoch=0, loss=0, validation=scores) if scores or not plan.steps else None
            self.state.keep_as_best(final=position.step == self.plan.steps)
        with closing(self.steps(range(position.step, plan.steps))) as steps:
            while position.step < plan.steps and not (self._out_of_patience() or self._is_beaten()):
                started = time.perf_counter()
                step = next(steps)
                throughput.waiting += time.perf_counter() - started
                loss += self._update(step)
                epoch_ends = position.step % plan.steps_per_epoch == 0 or position.step == plan.steps
                total = loss.item() if epoch_ends or position.step % STEPS_BETWEEN_REPORTS == 0 else None
                throughput.seconds += time.perf_counter() - started  # `item` has waited for the GPU
                if total is not None:
                    self._take_stock(total, epoch_ends)
                    loss.zero_()
                    report(throughput)
        self._write_model()
        return throughput

    def steps(self, numbers: range) -> Generator[Step, None, None]:
        if self.device_steps:
            return self.device_steps(numbers)
        return prefetched(
            partial(self.objective.prepare, self.reader, self.process_group), numbers, self._samplers
        )

    def backward(self, step: Step) -> torch.Tensor:
        """Leave the gradient of the whole batch's mean loss in the parameters."""
        self.network.zero_grad()
        loss = self.loss(step)
        (loss * (self.process_group.size / step.examples)).backward()  # DDP averages over trainers
        return loss.detach()

    def _descend(self, step: Step, rate: float | torch.Tensor) -> torch.Tensor:
        loss = self.backward(step)
        for weight, penalty in self._penalties:
            # What the loss never reaches keeps its start, or its type would collapse.
            if weight.grad is not None:
                weight.grad.addcmul_(weight.detach(), weight.grad.any(), value=penalty)
        self.state.optimizer.step(rate)
        return loss

    def _update(self, step: Step) -> torch.Tensor:
        """Returns the step's loss."""
        position = self.state.position
        rate = learning_rate(self.train_config, position.step, self.plan.steps)
        loss = self._replay(self._descend, step, rate) if self._replay else self._descend(step, rate)
        if (table := self.state.ids) and not self.plan.config.architecture.reads_history:
            rate *= self.train_config.id_learning_rate / self.train_config.learning_rate
            table.update(*table.gradient(), rate, self.train_config.id_weight_decay)
        position.step += 1
        if self.train_config.average_weights:
            self.state.add_to_average()
        position.examples += step.examples
        self.throughput.step = position.step
        self.throughput.examples += step.examples
        return loss

    def _take_stock(self, loss: float, epoch_ends: bool) -> None:
        position = self.state.position
        own = loss, meter.drain(), time.monotonic() - self._saved_at
        losses, counts, unsaved_seconds = zip(*self.process_group.gather(own), strict=True)
        position.loss += sum(losses)
        self.throughput.counts = dict(sum(counts, Counter(self.throughput.counts)))
        if not math.isfinite(position.loss):
            raise JobError(f"The loss is not finite at step {position.step}. Lower train.learning_rate.")
        if epoch_ends:
            with self.state.averaged():
                self._end_epoch(self._scores())
        bulk = max(1, self.plan.id_bytes / self.process_group.size / _CHECKPOINT_ID_BYTES)
        if position.step < self.plan.steps and unsaved_seconds[0] >= bulk * self.plan.output.checkpoint_seconds:
            self.plan.output.guard()
            self.state.save(self.plan.output.checkpoints)
            self._saved_at = time.monotonic()

    def _scores(self) -> dict[str, float]:
        return self._validator.scores(self.network) if self._validator else {}

    def _end_epoch(self, scores: dict[str, float]) -> None:
        position = self.state.position
        epoch = Epoch(
            epoch=len(position.history) + 1, loss=position.loss / position.examples, validation=scores
        )
        position.history.append(epoch)
        position.loss, position.examples = 0, 0
        if not position.best or self._matches(epoch, position.best):
            position.best_epoch = epoch.epoch
            self.state.keep_as_best(final=position.step == self.plan.steps)
        self.throughput.scores = {"loss": epoch.loss} | {f"val_{name}": value for name, value in scores.items()}

    def _matches(self, epoch: Epoch, best: Epoch) -> bool:
        """By the validation metrics in turn. Without them, by the training loss if that is to end the run."""
        if names := [name for name in epoch.validation if name in best.validation]:
            if (
                self.plan.config.architecture.reads_history
            ):  # a later epoch has settled more, so it wins a near tie
                highest = max(own.validation[names[0]] for own in self.state.position.history)
                return epoch.validation[names[0]] >= (1 - _TREND_LUCK) * highest
            ours, theirs = ([merit(name, own.validation[name]) for name in names] for own in (epoch, best))
            return ours >= theirs
        return epoch.loss <= best.loss or not self.train_config.patience or bool(self.plan.config.labels)

    def _out_of_patience(self) -> bool:
        position, patience = self.state.position, self.train_config.patience
        return patience is not None and len(position.history) - position.best_epoch >= patience

    def _is_beaten(self) -> bool:
        """Whether, a third of the way in, it is behind where its rival was after half as many epochs."""
        position, rival, epochs = self.state.position, self.plan.rival, len(self.state.position.history)
        if not (rival and position.best) or 3 * epochs < self.train_config.epochs or epochs < 2:
            return False
        return merits(position.best) < rival[: epochs // 2][-1]

    def _write_model(self) -> None:
        position, output = self.state.position, self.plan.output
        output.guard()
        checksum, id_parts = self.state.save_best(output.folder)
        if self.process_group.rank:
            return
        if output.roster:
            storage.write_bytes(f"{output.folder}/{ROSTER}", output.roster)
        if validated := self.plan.validated:
            changed = {
                "architecture": self.plan.config.architecture,
                "weights_checksum": checksum,
                "id_parts": id_parts,
            }
            validated.model_copy(update=changed | {"refit_steps": position.step}).write(
                f"{output.folder}/{output.card}"
            )
            return
        coverage = self._validator.coverage if self._validator else {}
        assert position.best
        ModelCard(
            **dict(self.plan.config),
            weights_checksum=checksum,
            id_parts=id_parts,
            history=position.history or [position.best],
            best_epoch=position.best_epoch,
            validation=position.best.validation | coverage,
        ).write(f"{output.folder}/{output.card}")
