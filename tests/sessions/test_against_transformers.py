"""Masks, positions, embeddings, distributions and moved slots, on every kernel set."""

import pytest
import torch
from transformers import DynamicCache

from tests.support.direct_model import PROMPT, TOLERANCE, gap
from tests.support.families import write_family
from tests.support.host_cuda import host_kernels
from tests.support.lora import write_adapter
from tests.support.processes import wait_until
from tests.support.session_rig import SessionRig, embeddings, forward, pages, visible
from tests.support.tiny_models import VOCAB_SIZE, load_reference
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.assembly import load_runner
from tokenloom_kernels.cpu import CpuKernels
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.reference import ReferenceKernels

KERNELS = {
    "reference": ReferenceKernels,
    "cpu": lambda: CpuKernels(1),
    "cuda-on-host": lambda: host_kernels(torch.float16),
    "cuda": lambda: CudaKernels(torch.float16, False),
}
EVERY_ID = {"top_k": 0, "token_ids": range(VOCAB_SIZE)}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def new_rig(model, kernels, **settings):
    settings = ExecutorSettings(model=str(model), kv_pages=32, max_batch_tokens=64, **settings)
    return SessionRig(load_runner(settings, KERNELS[kernels]()), token_count=VOCAB_SIZE)


def with_pages(rig):
    session = rig.open()
    session.call(allocate=pages(*range(5)))
    return session


@pytest.fixture(scope="module", params=[*list(KERNELS)[:-1], pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, tiny_model):
    rig = new_rig(tiny_model, request.param)
    # The worst that an earlier session could have left behind.
    rig.runner._cache.tensor.fill_(torch.nan)
    rig.runner._states.fill_(torch.nan)
    return rig


@pytest.fixture
def session(rig):
    yield (session := with_pages(rig))
    session.close()


def logprobs(session, tokens, end=None, **fields):
    """[rows, vocabulary]"""
    outputs = [{"row": row, "distribution": EVERY_ID} for row in range(len(tokens))]
    return table(session.call(forward=forward(tokens, end, outputs=outputs, **fields)))


def table(response):
    return torch.tensor([output.distribution.logprobs[:] for output in response.outputs])


def expected(reference, tokens=None, positions=None, **fields):
    if positions is not None:
        fields["position_ids"] = torch.tensor([list(positions)])
    return reference(tokens and torch.tensor([tokens]), **fields).logits[0].log_softmax(-1)


def test_masks_and_positions(session, reference):
    runs = (
        [[slot + 1] for slot in range(20)]
        + [[0, 2, 3, slot - 10, 4, 1, 1] for slot in range(20, 39)]
        + [[4, 36]]
    )
    positions = [*range(20), *range(300, 260, -2)]
    bias = torch.full((40, 40), -torch.inf)
    for row, each in enumerate(runs):
        bias[row, : row + 1][torch.tensor(visible(each))] = 0
    wanted = expected(reference, PROMPT[:40], positions, attention_mask=bias[None, None])
    assert gap(wanted, expected(reference, PROMPT[:40], positions)) > 1

    session.call(forward=forward(PROMPT[:20], sample=None))
    masks = [{"runs": each} for each in runs]
    assert (
        gap(logprobs(session, PROMPT[20:40], 40, positions=positions[20:], mask=masks[20:]), wanted[20:])
        < TOLERANCE
    )
    assert (
        gap(logprobs(session, PROMPT[:40], kv_pages=[], positions=positions, mask=masks), wanted) < TOLERANCE
    )


def test_embeddings_go_in_and_come_out(session, reference):
    vectors = reference.get_input_embeddings()(torch.tensor(PROMPT[:4]))
    vectors[2] = torch.randn(64, generator=torch.Generator().manual_seed(0)) * 0.1
    hidden = reference.model(inputs_embeds=vectors[None]).last_hidden_state[0]
    session.call(allocate=embeddings(0, 1))
    session.call(write_embeddings={"handles": [0], "vectors": [{"values": vectors[2].tolist()}]})
    inputs = [{"tokens": {"ids": PROMPT[:2]}}, {"embedding": 0}, {"tokens": {"ids": PROMPT[3:4]}}]
    outputs = [{"row": 3, "embedding": 0}, {"row": 1, "embedding": 1}]
    session.call(forward=forward(PROMPT[:4], inputs=inputs, outputs=outputs))
    read = session.call(read_embeddings=embeddings(1, 0)).embeddings
    assert gap(torch.tensor([vector.values[:] for vector in read]), hidden[[1, 3]]) < TOLERANCE

    wanted = expected(reference, inputs_embeds=torch.cat([vectors, hidden[3:]])[None])[4:]
    assert gap(logprobs(session, [0], 5, inputs=[{"embedding": 0}]), wanted) < TOLERANCE


def test_distributions_and_samples(session, reference):
    wanted = expected(reference, PROMPT[:9])[-1]
    specs = [{}, {"top_k": 64}, {"top_k": 2**32 - 1}, {"temperature": 2.5, "top_k": 3, "token_ids": [9, 4]}]
    outputs = [{"row": 8, "distribution": spec} for spec in [*specs, {"temperature": 1e-45, "top_k": 1}]]
    *found, coldest, drawn = session.call(
        forward=forward(PROMPT[:9], outputs=[*outputs, {"row": 8, "sample": {"temperature": 3}}])
    ).outputs
    for spec, output, count in zip(specs, found, [32, 64, VOCAB_SIZE, 3], strict=True):
        scaled, ids = (wanted / spec.get("temperature", 1)).log_softmax(0), output.distribution.token_ids[:]
        values = torch.tensor(output.distribution.logprobs[:])
        assert ids[count:] == spec.get("token_ids", [])
        assert len(set(ids[:count])) == count
        assert gap(values, scaled[ids]) < TOLERANCE
        assert gap(values[:count], scaled.topk(count).values) < TOLERANCE
    assert (coldest.distribution.token_ids, coldest.distribution.logprobs) == ([int(wanted.argmax())], [0])
    assert abs(drawn.sample.logprob - wanted[drawn.sample.token_id]) < TOLERANCE


def check_shifted_window(session, reference):
    """Keys that move back by 13 look, from position 27, as they did from 40. The sink moves as far on."""
    session.call(forward=forward(PROMPT[:40], sample=None))
    listed, kept = [0, 1, 2], [*range(4), *range(17, 40)]
    move = {"source_pages": listed, "target_pages": listed}
    session.call(copy_slots={**move, "source_slots": kept[4:], "target_start": 4, "position_shift": -13})
    session.call(copy_slots={**move, "source_slots": kept[:4], "position_shift": 100})

    cache, sink = DynamicCache(), DynamicCache()
    expected(reference, PROMPT[:40], past_key_values=cache)
    expected(reference, PROMPT[:4], range(113, 117), past_key_values=sink)
    for layer, sink_layer in zip(cache.layers, sink.layers, strict=True):
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        layer.keys[:, :, :4] = sink_layer.keys
    wanted = expected(reference, PROMPT[40:43], range(40, 43), past_key_values=cache)
    assert gap(logprobs(session, PROMPT[40:43], 30), wanted) < TOLERANCE


def test_shifted_slots(session, reference):
    check_shifted_window(session, reference)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {"sliding_window": 64}),
        ("qwen2", {"sliding_window": 64}),
        ("phi3", {"original_max_position_embeddings": 512}),
        ("smollm3", {}),
    ],
    ids=["two rotaries", "yarn", "partial rotary", "no rotary"],
)
def test_shifted_slots_in_other_families(tmp_path, family, changes):
    model = write_family(tmp_path, family, **changes)
    check_shifted_window(with_pages(new_rig(model, "reference")), load_reference(model))


@pytest.mark.parametrize("kernels", list(KERNELS)[1:-1])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"first_k_dense_replace": 2}),
        ("gemma4_text", {"sliding_window": 64, "enable_moe_block": False}),
    ],
    ids=["latent", "shared"],
)
def test_masks_positions_and_moved_slots_on_other_kinds_of_page(tmp_path, kernels, family, changes):
    """Only distances count, so a context that has moved on by 50 positions gives the same results."""
    model = write_family(tmp_path, family, **changes)
    rig, reference = new_rig(model, kernels), load_reference(model)
    rig.runner._cache.tensor.fill_(torch.nan)
    session, bias = with_pages(rig), torch.full((23, 23), -torch.inf).triu(1)
    bias[20:, 4:12] = -torch.inf
    wanted = expected(reference, PROMPT[:23], attention_mask=bias[None, None])[20:]
    assert gap(wanted, expected(reference, PROMPT[:23])[20:]) > 10 * TOLERANCE

    session.call(forward=forward(PROMPT[:20], sample=None))
    move = {"source_pages": [0, 1], "target_pages": [3, 2], "source_slots": range(20), "position_shift": 50}
    session.call(copy_slots=move)
    masks = [{"runs": [4, 8, rest]} for rest in (9, 10, 11)]
    found = logprobs(session, PROMPT[20:23], 23, kv_pages=[3, 2], positions=range(70, 73), mask=masks)
    assert gap(found, wanted) < TOLERANCE


def test_an_adapter_applies_to_its_own_passes_and_is_let_go_after_them(tmp_path, tiny_model, reference):
    from peft import PeftModel

    folder = write_adapter(tiny_model, tmp_path / "tuned")
    wanted = expected(PeftModel.from_pretrained(load_reference(tiny_model), folder), PROMPT[:8])
    rig = new_rig(tiny_model, "reference", adapter_dir=str(tmp_path))
    session, outputs, leases = with_pages(rig), [{"row": 0, "distribution": EVERY_ID}], []
    acquire = rig.runner.lease
    rig.runner.lease = lambda adapter: leases.append(adapter.name) or acquire(adapter)
    numbers = [
        session.send(forward=forward([token], end, outputs=outputs, adapter={"name": "tuned"}))
        for end, token in enumerate(PROMPT[:8], 1)
    ]
    missing = session.send(queue=1, forward=forward([1], kv_pages=[], adapter={"name": "none"}))
    wait_until(lambda: rig.settle() or {numbers[-1], missing} <= set(session.responses))
    assert gap(torch.cat([table(session.responses[number]) for number in numbers]), wanted) < TOLERANCE
    assert session.reasons(missing) == ["ADAPTER"]
    assert leases == ["tuned", "none"]
    assert not rig.shared.leases._held
    base = logprobs(session, PROMPT[:8])
    assert gap(base, expected(reference, PROMPT[:8])) < TOLERANCE < gap(base, wanted)
    rig.runner.adapters.close()
