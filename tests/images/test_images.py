"""Images on a tiny Qwen3-VL, whose images have rows, columns and features for several layers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from transformer_lens_vllm import edits, patching, spans
from transformer_lens_vllm.engine.scheduling.salts import cache_salts
from transformer_lens_vllm.protocol.images import TilePlace, grid_positions
from transformer_lens_vllm.protocol.spec import JobSpec, Prompt
from transformer_lens_vllm.protocol.tokens import Padding

from ..support import assert_close, engine_of, random_vector, relative_error, restored
from ..support.images import (
    GREEDY,
    IMAGE,
    assert_generation_matches,
    assert_pass_matches,
    assert_tower_matches,
    boot,
    file_of,
    picture,
    ragged_chats,
    said,
    url_of,
)
from ..support.sharing import always_sharing, work_shared

FAMILY = "qwen3_vl"
SITE = "blocks.2.hook_resid_post"
PROJECTOR = "vision_projector.hook_out"
# Longer than a block of the prefix cache, before the image and after it.
TEXT = "Look closely at what follows, and then say it."


def asking(image):
    return [said(TEXT, image, TEXT)]


@pytest.fixture(scope="module")
def _bridge(folder):
    with boot(folder, max_num_batched_tokens=160, max_num_seqs=8, block_size=32) as bridge:
        bridge.generate("Only text", max_new_tokens=1, **GREEDY)
        bridge([{"role": "user", "content": [{"type": "text", "text": "Only text"}]}])
        assert "_tower" not in vars(bridge._context.backend)
        assert "processor" not in vars(bridge._context.text.images)
        yield bridge


@pytest.fixture
def bridge(_bridge):
    with restored(_bridge):
        yield _bridge


def test_it_matches_hugging_face(bridge, oracle):
    assert_pass_matches(bridge, oracle, ragged_chats(), 1e-4)
    assert_tower_matches(bridge, oracle, 1e-4)
    # These fill more than a step, which ends inside an image.
    assert_generation_matches(bridge, oracle, [*ragged_chats(), asking(picture(6, 64, 64))], 1e-4)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=4))
def test_positions_are_those_of_hugging_face(oracle, images):
    places = []
    ids = []
    for n_before, height, width in images:
        places.append(TilePlace(len(ids) + n_before, height, width))
        ids += [5] * n_before + [IMAGE] * height * width
    ids = torch.tensor([[*ids, 5]])
    grids = torch.tensor([[1, 2 * height, 2 * width] for _, height, width in images])
    expected, _ = oracle.model.model.get_rope_index(ids, (ids == IMAGE).int(), grids)
    assert grid_positions(places, ids.shape[1]).tolist() == expected[:, 0].tolist()


def test_the_same_text_with_another_image_shares_no_cached_result(bridge, oracle):
    chats = [asking(picture(seed)) for seed in (10, 11, 10)]
    n_run = []
    for chat in chats:
        before = bridge.step_counts.tokens
        assert_generation_matches(bridge, oracle, [chat], 1e-4, n_new=2)
        n_run.append(bridge.step_counts.tokens - before)
    assert n_run[2] < n_run[1]

    before = work_shared(bridge)
    with always_sharing(bridge):
        logits = bridge(chats)
    assert work_shared(bridge) > before
    for row, chat in enumerate(chats):
        assert_close(logits[row], oracle.run(chat)["logits"])


def test_equal_features_in_another_shape_have_another_salt():
    def salts(place):
        spec = JobSpec(prompts=[Prompt([IMAGE] * 9)], padding=Padding.on_side([9], "right"), tiles={0: [place]})
        return cache_salts(spec, None, 0)

    assert salts(TilePlace(1, 2, 4)) == salts(TilePlace(1, 2, 4)) != salts(TilePlace(1, 4, 2))


def test_every_form_of_an_image_gives_the_same(bridge, tmp_path):
    image = picture(0)
    (tmp_path / "a.png").write_bytes(file_of(image))
    url = url_of(image)
    # As a phone saves one: on its side, with a note of that.
    exif = Image.Exif()
    exif[0x0112] = 6
    parts = [
        {"type": "image", "image": np.array(image)},
        {"type": "image", "image": file_of(image), "text": None},
        {"type": "image", "image": image.convert("RGBA")},
        {"type": "image", "image": file_of(image.rotate(90, expand=True), exif=exif)},
        {"type": "image", "path": tmp_path / "a.png"},
        {"type": "image", "url": url},
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
    ]
    logits = bridge([[{"role": "user", "content": [part, "Well?"]}] for part in parts])
    assert_close(logits, bridge([said(image, "Well?")]).expand_as(logits))


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"image": file_of(picture(0))[:200]}, "Prompt 1 has an image, number 1, that cannot be read.*truncated"),
        ({"image": b"no image"}, "Prompt 1 has an image, number 1, that cannot be read"),
        ({"path": "missing.png"}, "number 1.*missing.png"),
        ({"url": "http://127.0.0.1:9/a.png"}, "no image is fetched"),
        ({}, "needs one of the keys"),
        ({"image": picture(0), "max_pixels": 5}, "max_pixels"),
        ({"type": "text", "text": "<image>"}, "Prompt 1 has 1 images, and places for 2"),
        ({"type": "video", "video": "a.mp4"}, "Prompt 1 has a message with more than text"),
    ],
)
def test_a_bad_image_is_named(bridge, part, message):
    content = [*said(picture(0))["content"], {"type": "image", **part}]
    with pytest.raises(ValueError, match=message):
        bridge([[said("Fine")], [{"role": "user", "content": content}]])


def test_ids_and_images_must_fit(bridge):
    inputs = bridge.prepare_multimodal_inputs("<open><image><close>a<open><image><close>", [picture(0), picture(1)])
    ids, pixels, grids = (inputs[key] for key in ("input_ids", "pixel_values", "image_grid_thw"))
    cut = torch.ones_like(ids)
    cut[0, 3] = 0
    for keywords, message in [
        ({}, "an image's tokens and no image"),
        ({"pixel_values": pixels}, "needs image_grid_thw"),
        ({"pixel_values": pixels[:96], "image_grid_thw": grids[:1]}, r"1 images or tiles.*\[48\]"),
        ({"pixel_values": pixels[:, :5], "image_grid_thw": grids}, "image 0"),
        ({"pixel_values": pixels, "image_grid_thw": grids, "attention_mask": cut}, r"\[47\]"),
        ({"pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": cut}, "mm_token_type_ids"),
        ({"pixel_values": pixels, "image_grid_thw": grids, "position_ids": cut}, "position_ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            bridge(ids, **keywords)
    with pytest.raises(NotImplementedError, match="No gradient passes through the tower"):
        bridge(ids, pixel_values=pixels.clone().requires_grad_(), image_grid_thw=grids)
    tokens = bridge.generate(ids, pixel_values=pixels, image_grid_thw=grids, max_new_tokens=1, **GREEDY)
    assert tokens[0, 0] == bridge(ids, pixel_values=pixels, image_grid_thw=grids)[0, -1].argmax()


def test_a_model_of_text_takes_no_images(llama):
    assert llama.processor is None
    with pytest.raises(ValueError, match="takes no images"):
        llama.prepare_multimodal_inputs("w5", picture(0))


def test_spans_find_images_and_the_text_around_them(bridge):
    chat = ragged_chats()[2]
    tokens = bridge.to_tokens(chat)

    def text_of(span):
        return bridge.to_string(tokens[bridge.span_mask(chat, span)])

    assert torch.equal(bridge.span_mask(chat, spans.images()), tokens == IMAGE)
    assert text_of(spans.role("user", -1)) == "<open>" + "<image>" * 24 + "<close>Now?"
    assert text_of(spans.role("user") - spans.images() - spans.special()) == "Compare Now?"
    assert text_of(spans.role("assistant") | spans.text("ow?")) == "Two.ow?"
    _, cache = bridge.run_with_cache(chat, names_filter=SITE)
    _, pooled = bridge.run_with_cache(chat, names_filter=SITE, positions=spans.images(), pool="mean")
    assert_close(pooled[SITE][0], cache[SITE][tokens == IMAGE].mean(dim=0))


def test_the_projector_is_what_enters_the_stream(bridge):
    chat = asking(picture(0))
    vector = random_vector(bridge.cfg.d_model).requires_grad_()
    at_projector = bridge(chat, fwd_hooks=[(PROJECTOR, edits.Add(vector, positions=3))])
    in_stream = bridge(chat, fwd_hooks=[("hook_embed", edits.Add(vector, positions=spans.images()[3]))])
    assert_close(at_projector, in_stream)
    assert_close(*(torch.autograd.grad(x[0, -1, 5], vector)[0] for x in (at_projector, in_stream)))

    _, cache = bridge.run_with_cache(chat, names_filter=lambda name: "projector" in name or name == "hook_embed")
    assert list(cache) == ["vision_projector.hook_in", PROJECTOR, "hook_embed"]
    assert_close(cache["hook_embed"][cache.input_ids == IMAGE], cache["vision_projector.hook_vision_proj_out"])
    _, cache = bridge.run_with_cache(chat, names_filter=lambda name: name.endswith("resid_post"))
    assert len(cache) == bridge.cfg.n_layers

    bridge.add_hook(PROJECTOR, edits.Scale(0.0))
    _, cache = bridge.generate(chat, max_new_tokens=1, return_cache=True, names_filter=[PROJECTOR, SITE], **GREEDY)
    assert not cache[PROJECTOR].any()
    with pytest.warns(UserWarning, match="has no image"):
        bridge("Text")


def test_what_the_towers_hooks_cannot_do_is_refused(bridge):
    chat = asking(picture(0))
    block = "vision_encoder.blocks.1.hook_out"
    with pytest.raises(ValueError, match="read and not written"):
        bridge(chat, fwd_hooks=[(block, lambda x, hook: x * 2)])
    with pytest.raises(ValueError, match="this call has none"):
        bridge.run_with_cache("Text", names_filter=block)
    with pytest.raises(ValueError, match="rows for images"):
        bridge.run_with_cache(chat, names_filter=block, pool="mean")
    with pytest.raises(KeyError, match="rows for images"):
        bridge(chat, bwd_hooks=[(PROJECTOR, lambda x, hook: None)])


def test_scores_and_python_hooks_see_the_image(bridge, oracle):
    chats = [asking(picture(seed)) for seed in (0, 1)]
    scores = bridge.score(chats, [[7], [7]])
    for row, chat in enumerate(chats):
        assert_close(scores[row, 0], oracle.run(chat)["logits"][-1].log_softmax(-1)[7])
    for run in (bridge, lambda chat, **hooks: bridge.generate(chat, max_new_tokens=2, **hooks, **GREEDY)):
        seen = []
        run(chats[0], fwd_hooks=[(SITE, lambda x, hook, seen=seen: seen.append(x.clone()))])
        assert_close(seen[0][0], oracle.run(chats[0])[SITE])


def test_patching_one_image_into_another(bridge):
    clean, corrupted = ([said(picture(seed, 16, 16), "?")] for seed in (0, 1))
    _, cache = bridge.run_with_cache(clean)

    def metric(logits):
        return logits[0, -1, 5]

    grid = patching.get_act_patch_block_every(bridge, corrupted, cache, metric)[0]
    for position in (0, 7, 12):
        patch = edits.Set(cache["blocks.1.hook_resid_pre"][0, position], positions=position)
        assert_close(grid[1, position], metric(bridge(corrupted, fwd_hooks=[("blocks.1.hook_resid_pre", patch)])))
    assert relative_error(grid[1, 7], grid[1, 0]) > 1e-3
    with bridge.hooks([("blocks.2.hook_mlp_out", edits.Scale(3.0, positions=spans.role("user")))]):
        grid = patching.get_act_patch_resid_pre(bridge, corrupted, cache, metric)
        assert_close(grid[1, 12], metric(bridge(corrupted, fwd_hooks=[("blocks.1.hook_resid_pre", patch)])))


def test_no_stream_is_given_from_which_the_model_would_go_on_wrongly(bridge):
    with pytest.raises(NotImplementedError, match=r"edits\.Set"):
        bridge.input_to_embed(asking(picture(0)))


def test_the_count_of_parameters_has_the_tower(bridge, oracle):
    assert bridge.n_params_total == oracle.model.num_parameters()


def test_a_harvest_holds_and_remembers_its_images(bridge, oracle, tmp_path):
    def harvest(*seeds, **options):
        chats = [asking(picture(seed)) for seed in seeds]
        return bridge.harvest(chats, tmp_path, SITE, positions=spans.images(), verbose=False, **options)

    chat = asking(picture(1))
    expected = oracle.run(chat)[SITE][oracle.inputs(chat)["input_ids"][0] == IMAGE]
    assert_close(harvest(0, 1).prompt(1)[SITE], expected)
    assert len(harvest(0, 1)) == 2 * len(expected)
    with pytest.raises(ValueError, match="another input"):
        harvest(0, 2)
    with pytest.raises(ValueError, match="cannot be packed"):
        list(bridge.iter_activations([chat], SITE, pack=64))
    with pytest.raises(ValueError, match=r"Row 1 .* has an image past its first 12 tokens"):
        list(bridge.iter_activations(["Hi", chat], SITE, max_length=12, too_long="truncate", batch_tokens=1))


def test_a_harvest_remembers_an_edit_of_the_projector(bridge, tmp_path):
    chats = [asking(picture(0))]
    with bridge.hooks([(PROJECTOR, edits.Scale(0.0))]):
        edited = bridge.harvest(chats, tmp_path, "hook_embed", positions=spans.images(), verbose=False)
    assert not edited.prompt(0)["hook_embed"].any()
    with pytest.raises(ValueError, match="other settings"):
        bridge.harvest(chats, tmp_path, "hook_embed", positions=spans.images(), verbose=False)


def test_the_processors_options_act_or_are_refused(bridge, monkeypatch):
    settings = engine_of(bridge).runtime.configuration.vllm.model_config.multimodal_config
    monkeypatch.setattr(settings, "mm_processor_kwargs", {"max_pixels": 256})
    assert bridge._context.backend.load_processor()(text="<image>", images=picture(0, 32, 32))["input_ids"] == [
        [IMAGE] * 4
    ]
    monkeypatch.setattr(settings, "mm_processor_kwargs", {"max_pixel": 256})
    with pytest.raises(ValueError, match="max_pixels"):
        bridge._context.backend.load_processor()


def test_replicas_refuse_an_image(bridge):
    with pytest.raises(NotImplementedError, match="replicas"):
        bridge._context.text.detached().batch(asking(picture(0)))


def test_samples_and_compatibility_mode_keep_their_images(bridge, oracle):
    chats = [asking(picture(seed)) for seed in (0, 1)]
    expected = [oracle.run(chat)[SITE] for chat in chats]
    bridge.enable_compatibility_mode(disable_warnings=True)
    _, cache = bridge.generate(chats, 1, n=2, return_cache=True, names_filter=SITE, verbose=False)
    for row in range(4):
        assert_close(cache[SITE][row, :-1], expected[row // 2])


def test_many_images_are_processed_in_groups_as_each_is_alone(bridge, oracle):
    chats = [[said(picture(seed, 32 + 16 * (seed // 14)), "What is it?")] for seed in range(16)]
    logits = bridge(chats, padding_side="left")
    for row in (0, 7, 15):
        assert_close(logits[row, -1], oracle.run(chats[row])["logits"][-1], 1e-4)
    chats[9][0]["content"][0]["image"] = b"no picture"
    with pytest.raises(ValueError, match=r"(?i)prompt 9"):
        bridge(chats)
