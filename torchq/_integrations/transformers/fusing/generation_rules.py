"""Turns transformers' logits processors and stopping criteria into rules for the native loops.

Only its very classes are translated. A subclass, like any other, is called as it is.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as hf
from transformers.generation import stopping_criteria as stops

from torchq._runtime.generation import Kind, Processor, Rules


def _listed(tokens: Any) -> list[int]:
    return torch.as_tensor(tokens).long().flatten().tolist()


def _between(kind: Kind, tokens: Any, first: int, end: int) -> Processor:
    return Processor(kind, count=first, end=end, values=_listed(tokens))


def _penalty(given: Any, sequences: int) -> Processor | None:
    ignored = torch.as_tensor(
        0 if given.prompt_ignore_length is None else given.prompt_ignore_length
    )
    if ignored.shape not in ((), (sequences,)):
        return None
    return Processor(Kind.REPETITION, given.penalty, values=_listed(ignored.expand(sequences)))


_TRANSLATIONS: dict[type, Callable[[Any], Processor]] = {
    hf.MinLengthLogitsProcessor: lambda p: _between(Kind.SUPPRESS, p.eos_token_id, 0, p.min_length),
    hf.MinNewTokensLengthLogitsProcessor: lambda p: _between(
        Kind.SUPPRESS, p.eos_token_id, 0, p.prompt_length_to_skip + p.min_new_tokens
    ),
    hf.SuppressTokensLogitsProcessor: lambda p: Processor(
        Kind.SUPPRESS, values=_listed(p.suppress_tokens)
    ),
    hf.SuppressTokensAtBeginLogitsProcessor: lambda p: _between(
        Kind.SUPPRESS, p.begin_suppress_tokens, p.begin_index, p.begin_index + 1
    ),
    hf.ForcedBOSTokenLogitsProcessor: lambda p: _between(Kind.FORCE, p.bos_token_id, 1, 2),
    hf.ForcedEOSTokenLogitsProcessor: lambda p: _between(
        Kind.FORCE, p.eos_token_id, p.max_length - 1, p.max_length
    ),
    hf.NoRepeatNGramLogitsProcessor: lambda p: Processor(Kind.NO_REPEAT, count=p.ngram_size),
    hf.TemperatureLogitsWarper: lambda p: Processor(Kind.TEMPERATURE, p.temperature),
    hf.TopKLogitsWarper: lambda p: Processor(Kind.TOP_K, count=p.top_k),
    hf.TopPLogitsWarper: lambda p: Processor(Kind.TOP_P, p.top_p, p.min_tokens_to_keep),
    hf.MinPLogitsWarper: lambda p: Processor(Kind.MIN_P, p.min_p, p.min_tokens_to_keep),
    hf.LogitNormalization: lambda p: Processor(Kind.LOG_SOFTMAX),
}


def processor_for(given: Any, sequences: int, vocabulary: int) -> Processor:
    found = None
    if type(given) is hf.RepetitionPenaltyLogitsProcessor:
        found = _penalty(given, sequences)
    elif type(given) in _TRANSLATIONS and getattr(given, "filter_value", -math.inf) == -math.inf:
        found = _TRANSLATIONS[type(given)](given)
    # transformers raises its own error for a forced token that is not in the vocabulary.
    if found is None or (
        found.kind is Kind.FORCE and not set(found.values) <= set(range(vocabulary))
    ):
        checked: Any = hf.LogitsProcessorList([given])
        return Processor(Kind.CUSTOM, function=checked)
    return found


def _last_tokens_of_strings(criterion: Any) -> Tensor:
    """Flags the tokens that can complete one of its stop strings."""
    first = criterion.max_valid_positions * criterion.num_stop_strings
    flags: Tensor = (criterion.embedding_vec[:, first:-1] > 0).any(1)
    return flags


def add_criteria(rules: Rules, criteria: Any, scores: Callable[[], Any]) -> None:
    """`scores` gives what transformers would pass to a criterion as those."""
    others = stops.StoppingCriteriaList()
    for each in criteria:
        if type(each) is stops.MaxLengthCriteria:
            rules.max_length = min(rules.max_length, each.max_length)
            if each.max_length > (each.max_position_embeddings or math.inf) + 1:
                others.append(each)  # It warns as a text passes the model's own limit.
        elif type(each) is stops.EosTokenCriteria:
            rules.end_tokens += _listed(each.eos_token_id)
        else:
            others.append(each)
    if not others:
        return
    rules.custom_ends = lambda texts: others(texts, scores()).bool().tolist()
    if all(type(each) is stops.StopStringCriteria for each in others):
        flags = list(map(_last_tokens_of_strings, others))
        if len(set(map(len, flags))) == 1:
            rules.triggers = reduce(torch.logical_or, flags)
