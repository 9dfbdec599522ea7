"""The family table. For each type that is on the tree, tests/models/test_table.py proves that it is exact there.

It is a list and not a numerical probe: a hybrid that leaks between branches can differ by less than sound bf16 does.
"""

import textwrap
from dataclasses import dataclass
from enum import Enum

from ..compat.releases import NEED_AN_UPGRADE


class Images(Enum):
    """How a model's text layers treat the tokens of an image."""

    LIKE_TEXT = "like text"
    ON_A_GRID = "with positions on a grid"
    SEEN_WHOLE = "each seeing its whole image"


@dataclass(frozen=True)
class Family:
    """What one `model_type` needs."""

    why_padded: str | None = None  # None if the tree is exact.
    mixers: bool = False  # It may have convolutions or scans, which tree/mixers.py serves.
    images: Images | None = None  # None if rows with images are padded.
    window_in_mask: bool = False  # Its layers do not tell attention their window, which only their mask would hold.
    multiplies_logits: bool = False  # By `logits_scaling`, which the others divide by.
    has_position_table: bool = False  # One that is no `Embedding`, and so cannot be found by its class.


UNPROVEN = "the tree is not proven for it"
_PLAIN = """
    afmoe apertus apertus1p5_text arcee aria aria_text axk1 beam biogpt bitnet cohere cohere2 cohere2_moe cosmos3_edge
    cwm deepseek_v2 deepseek_v3 diffllama dots1 ergo ernie4_5 ernie4_5_moe ernie4_5_vl_moe exaone exaone4 exaone_moe
    flex_olmo flint gemma gemma2 gemma3_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm4_moe
    glm4_moe_lite glm4v_moe gpt2 gpt_bigcode gpt_neox gpt_oss granite granite_docling granite_swa granitemoe
    granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 internlm3 iquestcoder jais2 jetmoe
    kolibri1 laguna llama longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl
    minimax_m3_vl_text ministral ministral3 mistral mistral4 mixtral moshi muse_glimmer nanochat olmo olmo2 olmo3 olmoe
    opt paddleocr_vl param2moe persimmon phi phi3 qwen2 qwen3 qwen3_moe sarvam_mla sarvam_moe seed_oss smollm3
    solar_open starcoder2 vaultgemma youtu
"""
_HYBRID = """
    bamba falcon_h1 granitemoehybrid kimi_linear lara_mini lfm2 lfm2_moe lfm3 mamba2 nemotron_h
    olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next
"""
# Multimodal classes that hold a text model of another type.
_HOLDERS = """
    aya_vision cosmos3_omni deepseek_vl deepseek_vl_hybrid exaone4_5 fuyu got_ocr2 hyperclovax_vision_v2 idefics2
    idefics3 internvl kimi_k25 lfm2_vl lfm3_vl lighton_ocr llava_next llava_next_video llava_onevision
    llava_onevision1_5 minicpm_ocr minicpmv4_6 minicpmv4_7 mistral3 moss_transcribe_diarize ovis2 ovis2_5 pp_chart2table
    qianfan_ocr smolvlm video_llama_3 video_llava vipllava
"""
FAMILIES = {
    **dict.fromkeys((_PLAIN + _HOLDERS).split(), Family()),
    **dict.fromkeys(_HYBRID.split(), Family(mixers=True)),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), Family(images=Images.ON_A_GRID)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Family(mixers=True, images=Images.ON_A_GRID)),
    "gemma3": Family(images=Images.SEEN_WHOLE),
    "llava": Family(images=Images.LIKE_TEXT),
    **dict.fromkeys(("codegen", "ctrl", "gptj"), Family(has_position_table=True)),
    **dict.fromkeys(("phimoe", "qwen2_moe"), Family(window_in_mask=True)),
    "hyperclovax": Family(multiplies_logits=True),
    # A tiny twin passes or is in doubt, and the real model would not do.
    **dict.fromkeys(("bailing_hybrid", "gemma3n_text"), Family("it differs on the tree by more than the test allows")),
    "hrm_text": Family("it runs its layers many times, so the tree cannot tell that all were served"),
    "whisper": Family("it is made to attend to an encoder"),
    **dict.fromkeys(NEED_AN_UPGRADE, Family("it needs transformers 5.27 for the tree")),
}


def as_markdown() -> str:
    """The list of models in the manual."""
    listed = {name: family for name, family in sorted(FAMILIES.items()) if family.why_padded is None}
    lists = {
        "Text and images": [name for name, family in listed.items() if family.images],
        "Hybrids": [name for name, family in listed.items() if family.mixers and not family.images],
        "Others, on text": [name for name, family in listed.items() if not (family.mixers or family.images)],
    }
    return "\n\n".join(textwrap.fill(f"**{title}:** {', '.join(names)}.", 120) for title, names in lists.items())


if __name__ == "__main__":
    print(as_markdown())
