"""What would make a step faster. Each saving comes from running the clock on a changed step."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from drygpu import trace
from drygpu.cards import Card
from drygpu.clock.forecast import HOST, Forecast, step_seconds
from drygpu.trace import TracedOperator, Work, dtype_name
from drygpu.units import si

_WORTH_SAYING = 0.03  # of the step
_USUAL_HEAD_SIZE = 64
_Change = Callable[[TracedOperator], TracedOperator | None]


def time_advice(
    schedule: Sequence[TracedOperator], card: Card, forecast: Forecast, repeats: bool
) -> Iterator[str]:
    distinct = {id(x): x for x in schedule}
    worth = _WORTH_SAYING * forecast.seconds

    def saving(change: _Change) -> float:
        new = {address: change(operator) for address, operator in distinct.items()}
        if all(new[address] is operator for address, operator in distinct.items()):
            return 0
        changed = list(filter(None, (new[id(operator)] for operator in schedule)))
        return forecast.seconds - step_seconds(changed, card, repeats)

    def about(seconds: float) -> str:
        return f"{si(seconds, 's')} ({seconds / forecast.seconds:.0%})"

    half = "bfloat16" if "bfloat16" in card.matmul_dtypes else "float16"
    if "tf32" in card.matmul_dtypes and (saved := saving(_in_tf32)) > worth:
        yield f'TF32 would save about {about(saved)}: torch.set_float32_matmul_precision("high").'
    if (saved := saving(lambda operator: _in_16_bits(operator, half))) > worth:
        yield f"torch.autocast with {half} would save about {about(saved)} in the matmuls."
    has_scores = any(
        operator.work.square and operator.work.kind == "softmax" for operator in distinct.values()
    )
    if has_scores and (saved := saving(_with_fused_attention)) > worth:
        yield (
            f"Attention's scores are written out. A fused kernel would save about {about(saved)}: "
            "F.scaled_dot_product_attention has one."
        )
    if (saved := saving(_aligned)) > worth:
        worst = max((x for x in distinct.values() if not x.work.is_aligned), key=lambda x: x.flops)
        odd = [f" ({size:,})" for size in worst.work.sizes[::-1] if size % 8]
        yield (
            f"A matmul in {worst.component} has a size that is no multiple of 8{''.join(odd[:1])}. "
            f"Padding it would save about {about(saved)}."
        )
    waiting = (
        saving(lambda operator: None if operator.work.kind in trace.WAITS else operator)
        if repeats
        else 0
    )
    if waiting > worth:
        lines = Counter(
            operator.module for operator in schedule if operator.work.kind in trace.WAITS
        )
        yield (
            f"The host waits for the card at {', '.join(x for x, _ in lines.most_common(3))}, and "
            f"the card then runs dry. Without the waits it would save about {about(waiting)}: read "
            "values less often, and copy from pinned memory with non_blocking=True."
        )
    asleep = sum(
        operator.work.sizes[0] for operator in schedule if operator.work.kind == trace.SLEEP
    )
    if (idle := forecast.by_kind[HOST] - waiting - asleep) > 3 * worth:
        yield (
            "The kernels are so small that the host cannot launch them fast enough. A larger batch "
            f"or torch.compile would save up to {about(idle)}."
        )


def _in_tf32(operator: TracedOperator) -> TracedOperator:
    is_slow = operator.work.kind == "matmul" and dtype_name(operator.dtype) == "float32"
    return operator._replace(dtype="tf32") if is_slow else operator


def _in_16_bits(operator: TracedOperator, half: str) -> TracedOperator:
    is_slow = operator.flops and dtype_name(operator.dtype) in ("float32", "tf32")
    return (
        operator._replace(dtype=half, bytes_moved=operator.bytes_moved // 2)
        if is_slow
        else operator
    )


def _with_fused_attention(operator: TracedOperator) -> TracedOperator | None:
    """An operator as fused attention would run it: of those that touch the scores, only matmuls."""
    if not (keys := operator.work.square):
        return operator
    if not operator.flops:
        return None
    work = Work("attention", (keys, min(*operator.work.sizes, _USUAL_HEAD_SIZE)))
    return operator._replace(name=f"flash attention {operator.phase}", bytes_moved=0, work=work)


def _aligned(operator: TracedOperator) -> TracedOperator:
    return (
        operator
        if operator.work.is_aligned
        else operator._replace(work=operator.work._replace(is_aligned=True))
    )
