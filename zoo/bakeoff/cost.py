"""A model of what one arm costs on this machine, in seconds and in bytes. It reads no weights.

The speed comes from timing one feed-forward block of the base's width, with random weights. The constants
below cover what that leaves out; they were fitted to whole bake-offs on a CPU.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from zoo.bakeoff.latency import TOWER_PARAMETERS
from zoo.data.rows import Row
from zoo.data.splits import Splits, by_state
from zoo.hardware import DTYPES, synchronize, token_budget
from zoo.plugins import Device
from zoo.plugins.manager import part
from zoo.plugins.method import Method
from zoo.plugins.questions import as_text
from zoo.registry.recipes import Settings
from zoo.scoring.agreement import CHECKED_CHARACTERS, CHECKED_ROWS, FEWEST_CHECKED_ROWS, quick_precisions
from zoo.scoring.timing import LATENCY_REQUESTS
from zoo.training.class_vectors import EXAMPLES_A_CLASS
from zoo.training.config import RunConfig, shape_of
from zoo.training.memory import BYTES_A_TRAINED_WEIGHT, USABLE_MEMORY, activation_bound
from zoo.training.preflight import SAMPLE_ROWS, Readability
from zoo.training.sampler import ROWS_TOGETHER, total_draws
from zoo.training.teaching import Source
from zoo.training.temperatures import MAX_CALIBRATION_ROWS

CHARACTERS_A_TOKEN, FEWEST_CHARACTERS_A_TOKEN = 4.2, 2
MARKUP_TOKENS, NAME_TOKENS = 40, 3
ASSUMED_TOKENS = 250
"""In a row of a dataset that is not downloaded yet."""
TIMED_WIDTH = 768
"""A wider layer is timed at this width, and scaled by its arithmetic."""
LAYER_FACTOR, ATTENTION_FACTOR = 1.2, 2.0
"""The time of a product in a whole layer, and in attention, against one in the timed block."""

ANSWERING_TIME = {"fp32": 1.0, "bf16": 0.6, "fp16": 0.6, "int8": 0.4}
ADAPTER_FACTOR = 1.6
"""A step with LoRA, against a bare pass forward and back."""
PASS_SECONDS_A_LAYER = 3e-4
"""Python's share of one forward pass. A training pass takes `TRAINING_PASS` times that."""
TRAINING_PASS = 5
STEP_SECONDS = 1e-3
OPTIMISER_SECONDS_A_PARAMETER = 3e-9
LOAD_SECONDS, LOAD_SECONDS_A_PARAMETER = 0.05, 4e-9
ROW_SECONDS, OPTION_SECONDS, TOKEN_SECONDS = 1e-4, 1e-6, 1e-6
"""To write one row's prompt and read its answer."""
GPU_SPEEDUP = 30
"""Of the optimiser's pass over memory."""

BYTES_A_TRAINED_PARAMETER = 4 * (4 + 3 + 3 + 1)
"""Its value, gradient and two moments; a checkpoint of three of those, twice while it is written; the result."""
BYTES_A_LOADED_PARAMETER = 4 + 4 + 2
"""In fp32 for the precision checks, and in the mapped file and a repacked copy while it is loaded."""
BYTES_A_SAMPLE, BYTES_A_SAMPLED_OPTION = 400, 8


class Lengths(NamedTuple):
    """The sizes of an arm's prompts, in tokens."""

    mean: float
    of_question: float
    """The part of the mean that is not the state's."""
    attended: float
    """How many tokens the average token attends to."""
    longest: int
    options: float

    @classmethod
    def of(cls, rows: Sequence[Row], found: Readability | None, config: RunConfig) -> Self:
        """Take them from the tokenizer if it was at hand, or else from the rows' characters."""
        some, window = rows[:: max(1, len(rows) // SAMPLE_ROWS)], config.shape.window or math.inf
        options = fmean(len(row.question.names) for row in some) if some else 2
        if found and found.lengths:
            lengths, of_question, longest = found.lengths, found.question_tokens, found.longest
        elif rows:
            asked = [
                len(as_text(row.question.instructions) + "".join(row.question.option_texts)) for row in some
            ]
            is_alone = part("layout", config.first_settings.layout).reads_state_alone
            of_question = 0 if is_alone else fmean(asked) / CHARACTERS_A_TOKEN + MARKUP_TOKENS
            images = config.image_tokens * max(len(row.images) for row in some)
            lengths = [
                round(len(str(row.state)) / CHARACTERS_A_TOKEN + of_question) + images + 1 for row in some
            ]
            longest = max(lengths) + max(len(str(row.state)) for row in rows) // FEWEST_CHARACTERS_A_TOKEN
        else:
            lengths, of_question, longest = (
                [ASSUMED_TOKENS],
                0,
                config.first_settings.window or ASSUMED_TOKENS,
            )
        attended = sum(length * min(length, window) for length in lengths) / sum(lengths)
        return cls(fmean(lengths), of_question, attended, longest, options)


class Count(NamedTuple):
    """A number of rows, and of the distinct states among them."""

    rows: float
    states: float

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        return cls(len(rows), len(by_state(rows)))

    def at_most(self, rows: float | None) -> "Count":
        return self.times(min(1, rows / self.rows)) if rows and self.rows else self

    def times(self, factor: float) -> "Count":
        return Count(self.rows * factor, self.states * factor)


def counts_of(splits: Splits) -> dict[str, Count]:
    return {split: Count.of(rows) for split, rows in splits.parts.items() if rows}


@cache
def _weight_seconds(device: Device, width: int, work: str) -> float:
    """Time one token against one weight of a layer. `work` is `forward`, `backward` (frozen weights) or `full`."""
    is_full, hidden = work == "full", 4 * width
    where: dict[str, Any] = {
        "device": device.name,
        "dtype": torch.float32 if is_full else DTYPES[device.dtype],
    }
    with torch.random.fork_rng(devices=[]):
        up, down = nn.Linear(width, hidden, **where), nn.Linear(hidden, width, **where)
        layer = nn.Sequential(nn.LayerNorm(width, **where), up, nn.GELU(), down)
        states = torch.randn(token_budget(device) // 2, width, **where)  # [tokens, width]
    layer.requires_grad_(is_full)
    states.requires_grad_(work != "forward")
    # This thread's own time is what an idle machine would take, whatever else runs just now.
    times, clock = [], time.perf_counter if device.is_gpu else time.thread_time
    for _ in range(6):
        started = clock()
        with torch.autocast(states.device.type, DTYPES[device.dtype], is_full and device.is_half):
            output = layer(states)
        if work != "forward":
            output.backward(output.detach())
        synchronize(device)
        times.append(clock() - started)
    return min(times) / len(states) / (2 * width * hidden)


@dataclass
class ArmCost:
    """The costs of one arm's runs."""

    config: RunConfig
    lengths: Lengths
    device: Device

    @cached_property
    def _method(self) -> type[Method]:
        return part("method", self.config.first_settings.method)

    @property
    def is_frozen(self) -> bool:
        return bool(self._method.is_frozen)

    @cached_property
    def _reads_state_alone(self) -> bool:
        return bool(part("layout", self.config.first_settings.layout).reads_state_alone)

    @property
    def _linear(self) -> float:
        return self.config.shape.linear_parameters * self.config.layers / self.config.shape.layers

    @property
    def parameters(self) -> int:
        return int(self.config.shape.parameters - self.config.shape.linear_parameters + self._linear)

    @property
    def _is_adapter(self) -> bool:
        return "lora_rank" in self._method.keys

    @property
    def _trained_parameters(self) -> float:
        """A method that is neither frozen nor LoRA is taken to train all that it may."""
        settings = self.config.first_settings
        if self.is_frozen or self._is_adapter:
            return self._is_adapter * settings.lora_rank * self._features
        return self.parameters if settings.train_embeddings else self._linear

    @property
    def _features(self) -> float:
        """The summed inputs and outputs of the linear layers."""
        return 1.5 * self._linear / self.config.shape.width

    def _token_seconds(self, work: str) -> float:
        """Return the time of one token through all the kept layers."""
        shape = self.config.shape
        attention = ATTENTION_FACTOR * 2 * shape.width * self.lengths.attended * self.config.layers
        a_weight = _weight_seconds(self.device, min(shape.width, TIMED_WIDTH), work)
        return (LAYER_FACTOR * self._linear + attention) * a_weight

    def _tokens(self, count: Count, together: float = math.inf) -> float:
        """Return the tokens that these rows take, where at most `together` rows can share one state."""
        mean, of_question = self.lengths.mean, self.lengths.of_question
        if self._reads_state_alone:
            return count.states * mean
        states = max(count.states, count.rows / together) if self.config.shape.causal else count.rows
        return states * (mean - of_question) + count.rows * of_question

    def _prompt_seconds(self, count: Count) -> float:
        return count.rows * (
            ROW_SECONDS + OPTION_SECONDS * self.lengths.options
        ) + TOKEN_SECONDS * self._tokens(count)

    @property
    def _pass_seconds(self) -> float:
        return PASS_SECONDS_A_LAYER * self.config.layers

    @property
    def _load_seconds(self) -> float:
        return LOAD_SECONDS + LOAD_SECONDS_A_PARAMETER * self.parameters

    def forward_seconds(self, count: Count) -> float:
        """Return the time for the torso to read these rows once."""
        a_token = self._token_seconds("forward") + self._pass_seconds / token_budget(self.device)
        return self._tokens(count) * a_token + self._prompt_seconds(count)

    def _draws(self, settings: Settings, train: Count) -> tuple[Count, int]:
        """Return what one member of a stage draws, and in how many steps."""
        train = train.at_most(settings.max_rows)
        units = round(train.states if self._reads_state_alone else train.rows) or 1
        a_step: float = settings.rows_per_step
        if settings.tokens_per_step:
            a_step = max(1, settings.tokens_per_step / self.lengths.mean)
        drawn = settings.max_steps * a_step if settings.max_steps else total_draws(units, settings)
        return train.times(drawn / units), settings.max_steps or math.ceil(drawn / a_step)

    def steps(self, train: Count) -> int:
        return sum(s.settings.members * self._draws(s.settings, train)[1] for s in self.config.stages)

    def training_seconds(self, train: Count) -> float:
        """Return the time of one run's stages, without the one reading of the rows that a frozen torso needs."""
        return sum(s.settings.members * self._stage_seconds(s.settings, train) for s in self.config.stages)

    def _stage_seconds(self, settings: Settings, train: Count) -> float:
        (drawn, steps), train = self._draws(settings, train), train.at_most(settings.max_rows)
        seconds = self._load_seconds + self._prompt_seconds(train) + self._prompt_seconds(drawn)
        seconds += steps * STEP_SECONDS
        if settings.anchor_weight:
            seconds += self.forward_seconds(drawn) * self.config.shape.layers / self.config.layers
        if self.is_frozen:
            return seconds
        tokens = self._tokens(drawn, ROWS_TOGETHER)
        if part(
            "head", settings.head
        ).learns_classes:  # each class starts from its rows, and its name is a row
            seconds += self.forward_seconds(
                train.at_most(EXAMPLES_A_CLASS * self.lengths.options * train.rows / train.states)
            )
            tokens += (
                drawn.rows / train.rows * self.lengths.options * (NAME_TOKENS + self.lengths.of_question)
            )
        if self._is_adapter:
            adapted = min(1, (settings.lora_layers or math.inf) / self.config.layers)
            a_token = adapted * ADAPTER_FACTOR * self._token_seconds("backward")
            a_token += (1 - adapted) * self._token_seconds("forward")
        else:
            a_token = self._token_seconds("full")
        passes = steps * math.ceil(tokens / steps / max(token_budget(self.device), self.lengths.mean))
        optimiser = (
            OPTIMISER_SECONDS_A_PARAMETER
            * self._trained_parameters
            / (GPU_SPEEDUP if self.device.is_gpu else 1)
        )
        return seconds + tokens * a_token + passes * TRAINING_PASS * self._pass_seconds + steps * optimiser

    def scoring_seconds(self, counts: dict[str, Count], splits: Sequence[str]) -> float:
        """Return the time to load a run's model and answer these splits."""
        scored = [
            counts[split].at_most(MAX_CALIBRATION_ROWS if split == "calibration" else None)
            for split in splits
            if split in counts
        ]
        return self._load_seconds + sum(map(self.forward_seconds, scored))

    @property
    def _checked_rows(self) -> float:
        """How many rows a precision check reads. Of long ones it reads fewer."""
        return min(
            CHECKED_ROWS,
            max(FEWEST_CHECKED_ROWS, CHECKED_CHARACTERS / CHARACTERS_A_TOKEN / self.lengths.mean),
        )

    def finishing_seconds(self, counts: dict[str, Count]) -> float:
        """Return the time to check a run's precisions, answer its test rows and package it."""
        checked = counts.get("calibration", counts["selection"]).at_most(self._checked_rows)
        others = {"fp32", *quick_precisions(self.device)} - {self.device.dtype}
        in_fp32 = self.forward_seconds(checked) / ANSWERING_TIME[self.device.dtype]
        checks = sum(self._load_seconds + ANSWERING_TIME[dtype] * in_fp32 for dtype in others)
        return checks + self.scoring_seconds(counts, ["test", "unseen"])

    def embedding_seconds(self, texts: int) -> float:
        """Return the time to read this many states alone, for the baselines. A frozen run has stored them."""
        if self.is_frozen and self._reads_state_alone:
            return 0
        tokens = texts * (self.lengths.mean - self.lengths.of_question)
        return self._load_seconds + tokens * self._token_seconds("forward")

    @property
    def latency_seconds(self) -> float:
        requests = 2 * LATENCY_REQUESTS + 1
        return (
            self._load_seconds
            + self.forward_seconds(Count(requests, requests))
            + requests * self._pass_seconds
        )

    @property
    def weight_bytes(self) -> int:
        """The memory of the loaded model."""
        tower = TOWER_PARAMETERS if self.config.vision or self.config.start_has_graft else 0
        return (self.parameters + tower) * DTYPES[self.device.dtype].itemsize

    def peak_bytes(self, train: Count) -> int:
        """Return the most that one run adds to the process, in training or in its checks."""
        config, size = self.config, DTYPES[self.device.dtype].itemsize
        tokens = max(token_budget(self.device), self.lengths.longest)
        attended = min(self.lengths.longest, max(config.shape.window or 0, self.lengths.attended))
        masks = 4 * tokens * attended
        # A text's windows are answered a pass at a time, though they are trained on together.
        window = (self._reads_state_alone and config.first_settings.window) or tokens
        at_once = min(tokens, max(token_budget(self.device), window))
        answering = at_once * activation_bound(self._features, 4) / config.layers + masks
        kept = 0 if self.is_frozen else activation_bound(self._features, size if self._is_adapter else 4)
        state, helper = BYTES_A_TRAINED_PARAMETER * self._trained_parameters, size * self._helper_parameters
        drawn = max(self._draws(stage.settings, train)[0].rows for stage in config.stages)
        schedule = drawn * (BYTES_A_SAMPLE + BYTES_A_SAMPLED_OPTION * self.lengths.options)
        loading = BYTES_A_LOADED_PARAMETER * self.parameters
        most = self.weight_bytes + schedule + answering + max(tokens * kept + state + helper, loading)
        if (
            self.device.is_gpu
        ):  # passes are sized to its memory, and a helper is let go before the student loads
            on_device = (4 + BYTES_A_TRAINED_WEIGHT) * self._trained_parameters
            most = min(most, max(USABLE_MEMORY * self.device.memory, self.weight_bytes + on_device, helper))
        return int(most)

    @property
    def _helper_parameters(self) -> int:
        """The size of the largest whole base that a stage loads, for an anchor, captions or a teacher."""
        config, sizes = self.config, [0]
        for settings in (stage.settings for stage in config.stages):
            if settings.anchor_weight or settings.objective == "caption":
                sizes.append(config.shape.parameters)
            if settings.teacher and (teacher := Source(settings.teacher, config.registry).base):
                sizes.append(shape_of(teacher).parameters)
        return max(sizes)
