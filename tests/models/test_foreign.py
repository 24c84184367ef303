"""Models that take audio or images, or come from other libraries. None may end in an internal error."""

import pytest
import torch

import ragged_compile
from tests.support.checks import assert_same, check_trains, compiled_copy, run_both
from tests.support.models import DECODER, Encoder, batches, keep_of, stock

pytestmark = pytest.mark.thorough

IMAGE, VISION_START = 95, 96


def test_moonshine():
    sizes = dict(hidden_size=32, intermediate_size=32, vocab_size=97)
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_num_hidden_layers": 1, f"{side}_num_attention_heads": 2}
    model, keep = stock("moonshine", **sizes), keep_of([6000, 2000, 4000])
    batch = dict(input_values=torch.randn(keep.shape) * keep, attention_mask=keep.long(), use_cache=False)
    batch["decoder_input_ids"], compiled = torch.randint(3, 97, (3, 5)), compiled_copy(model)
    assert_same(compiled(**batch).last_hidden_state, model(**batch).last_hidden_state, tolerance=1e-3)
    assert "internal-error" not in ragged_compile.stats(compiled).fallbacks


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(no-attention|nothing-to-gain|unsupported-)")
@pytest.mark.parametrize(
    "family, vision",
    [
        ("qwen2_vl", dict(embed_dim=16, hidden_size=32)),
        ("qwen3_vl", dict(hidden_size=16, out_hidden_size=32, intermediate_size=16, deepstack_visual_indexes=[0])),
    ],
)
def test_qwen_vl_given_an_image(family, vision):
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1])
    model = stock(
        family,
        text_config=DECODER | dict(num_hidden_layers=1, rope_parameters=rope),
        vision_config=vision | dict(depth=1, num_heads=2, patch_size=2, temporal_patch_size=1),
        image_token_id=IMAGE,
        vision_start_token_id=VISION_START,
    )
    keep = keep_of([14, 7, 3])
    ids = torch.randint(3, 90, keep.shape) * keep
    ids[:2, 1], ids[:2, 2:6] = VISION_START, IMAGE
    batch = dict(input_ids=ids, attention_mask=keep.long(), mm_token_type_ids=(ids == IMAGE).int(), use_cache=False)
    batch |= dict(pixel_values=torch.randn(32, 12), image_grid_thw=torch.tensor([[1, 4, 4]] * 2))
    compiled = compiled_copy(model)
    assert_same(compiled(**batch).last_hidden_state, model(**batch).last_hidden_state, keep, 1e-3)
    assert "internal-error" not in ragged_compile.stats(compiled).fallbacks


def test_a_tensor_of_sizes_does_not_keep_training_padded():
    def scaled(x, keep):
        return x * torch.tensor([x.shape[0], x.shape[1]]).sum() / 20

    check_trains(Encoder(between=scaled, head=lambda x, keep: (x * keep[..., None]).mean()).train(), batches()[:2], 0.7)


def _asks_questions(x, keep):
    def sign(row):
        return -row if torch._C._functorch.is_functorch_wrapped_tensor(row) else row

    return sign(x) * (3 if torch.backends.mps.is_available() else 2), sign


def test_questions_about_the_platform_and_about_transforms_do_not_break_the_graph():
    model = compiled_copy(eager := Encoder(between=lambda x, keep: _asks_questions(x, keep)[0]), strict=True)
    run_both(eager, model, batches()[:1])
    assert (ragged_compile.stats(model).graphs, ragged_compile.stats(model).packed_calls) == (1, 1)


@pytest.mark.filterwarnings("ignore")
def test_inside_a_transform_that_question_has_eagers_answer():
    eager = Encoder(between=lambda x, keep: torch.vmap(_asks_questions(x, keep)[1])(x))
    run_both(eager, compiled_copy(eager), batches()[:1])


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["encoder", "rotary encoder", "decoder with lens"])
def test_x_transformers_with_flash_attention(setup, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")  # or the library runs a Triton kernel of its own on the CPU
    library = pytest.importorskip("x_transformers")
    settings = dict(dim=32, depth=1, heads=2, attn_dim_head=32, attn_flash=True)
    settings |= dict(rotary_pos_emb=True, use_rmsnorm=True, ff_glu=True) if "rotary" in setup else {}
    layers = (library.Encoder if "encoder" in setup else library.Decoder)(**settings)
    model = library.TransformerWrapper(num_tokens=97, max_seq_len=32, attn_layers=layers)
    keep = keep_of([20, 4, 9])
    ids, given, real = torch.randint(1, 97, keep.shape), {"mask": keep}, keep
    if "lens" in setup:
        model, given, real = library.AutoregressiveWrapper(model), {"lens": keep.sum(1)}, None
    compiled = compiled_copy(model.eval(), strict=True)
    assert_same(compiled(ids, **given), model(ids, **given), real)
    assert ragged_compile.stats(compiled).saved_work > 1 / 3
