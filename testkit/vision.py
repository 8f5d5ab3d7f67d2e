"""Tiny vision models of two families, and a server for them that can prepare its images wrongly."""

import base64
import io
import json
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from testkit.chat_server import ChatServer

FAMILIES = ("idefics3", "qwen2_vl")
TILE, TOKENS_A_TILE, IMAGE_TOKEN = 32, 4, 256
_MARKERS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    + [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)],
    "qwen": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
}
_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def save_vision_model(folder, family, seed=0):
    """Its chat template is in the processor's file alone. It writes ASCII, and now and then its image token."""
    is_tiled = family == "idefics3"
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    plain = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    plain.pre_tokenizer, plain.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    plain.add_special_tokens([*_MARKERS["idefics3" if is_tiled else "qwen"], "<turn>", "<end>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="<end>")
    tokenizer.save_pretrained(folder)

    text = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    text |= {"num_key_value_heads": 2, "vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    text |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    if is_tiled:
        tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        tower |= {"image_size": TILE, "patch_size": 8}
        more, text = {"scale_factor": 2, "pad_token_id": None}, text | {"model_type": "llama"}
        processor = {"image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor"}
        processor |= {"size": {"longest_edge": 4 * TILE}, "max_image_size": {"longest_edge": TILE}}
        Path(folder, "processor_config.json").write_text(json.dumps({"image_seq_len": TOKENS_A_TILE}))
    else:
        tower = {"depth": 1, "num_heads": 2, "patch_size": 14}
        if family == "qwen2_vl":
            tower |= {"embed_dim": 32, "hidden_size": 64}
        else:
            tower |= {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
        more = {"vision_start_token_id": 257, "vision_end_token_id": 258, "video_token_id": 259}
        text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 56 * 56, "max_pixels": 224 * 224}
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, image_token_id=IMAGE_TOKEN, **more)
    config.tie_word_embeddings = False
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
    model.get_input_embeddings().weight.normal_()
    tokens = torch.arange(len(tokenizer))
    model.lm_head.weight.mul_(torch.where((tokens < 94) | (tokens == IMAGE_TOKEN), 4, 0.1)[:, None])
    model.save_pretrained(folder)
    marker = "<image>" if is_tiled else "<|vision_start|><|image_pad|><|vision_end|>"
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": _TEMPLATE.replace("IMAGE", marker)}))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def image_part(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    url = f"data:image/{form.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _by_floats(image, size, resample, last_step=np.round):
    """The right filter as another library has it, with no rounding between the two axes."""

    def kernel(x):
        x = np.abs(x)
        if resample == Image.Resampling.LANCZOS:
            return np.sinc(x) * np.sinc(x / 3) * (x < 3)
        return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((-0.5 * x + 2.5) * x - 4) * x + 2) * (x < 2))

    values = np.asarray(image, float)
    for length in size[::-1]:
        scale = len(values) / length
        weights = kernel((np.arange(len(values)) + 0.5 - (np.arange(length)[:, None] + 0.5) * scale) / max(scale, 1))
        values = np.tensordot(weights / weights.sum(1, keepdims=True), values, 1).swapaxes(0, 1)
    return Image.fromarray(last_step(values.round(6)).clip(0, 255).astype(np.uint8))


RIGHT = ("correct", "other-library", "rounds-down", "drops-alpha", "jitters")
WRONG = {
    "token-missing": "number or the place of the image tokens",
    "line-break": "a line break is put after the image",
    "image-last": "put after the text",
    "bilinear": "with a bilinear filter, and",
    "close-filter": "filter, and not with",
    "stretched": "stretched to a square",
    "letterbox": "padded to keep its aspect ratio",
    "bgr": "order BGR",
    "imagenet": "normalized with",
    "own-mean": "normalized with a mean of (0.4",
    "own-deviation": "normalized with a deviation of 0.3",
    "tiles-reversed": "reversed",
    "tiles-by-columns": "column by column",
    "images-reversed": "images of a prompt are in reverse order",
    "stale-cache": "a cache ignores the image",
}
"""Each fault, and what the words that name it must hold."""


class _Prompt(list):
    inputs = {}


class VisionServer(ChatServer):
    """It prepares images by hand, as real engines do. `faults` may be changed between requests."""

    auto_class = AutoModelForImageTextToText

    def __init__(self, model, *faults, **options):
        super().__init__(model, **options)
        self.faults, self.images_by_text, self._next = set(faults), {}, threading.local()
        self.tokenizer.chat_template = json.loads(Path(model, "chat_template.json").read_text())["chat_template"]
        self.is_tiled = self.model.config.model_type == "idefics3"
        self.whole, self.model = self.model, self._forward

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def _as_computed(self, ids):
        self._next.inputs = getattr(ids, "inputs", {})
        return super()._as_computed(ids)

    def _forward(self, ids, **cached):
        """Qwen-VL keeps the shift of its positions on the model, and each request needs its own."""
        inputs, self._next.inputs, base = self._next.inputs, {}, self.whole.base_model
        ids = inputs.pop("input_ids", ids)
        base.rope_deltas = getattr(cached[self.cache_name], "shift", None)

        def drop_a_token(_, arguments, named):
            kept = torch.arange(ids.shape[1]) != (ids[0] == IMAGE_TOKEN).nonzero()[-1]
            positions = None if named["position_ids"] is None else named["position_ids"][..., kept]
            return arguments, named | {"inputs_embeds": named["inputs_embeds"][:, kept], "position_ids": positions}

        with ExitStack() as hooks:
            if inputs and "token-missing" in self.faults:
                hooks.enter_context(self.whole.get_decoder().register_forward_pre_hook(drop_a_token, with_kwargs=True))
            output = self.whole(ids, **cached, **inputs)
        cached[self.cache_name].shift = base.rope_deltas
        return output

    def _resized(self, image, size):
        resample = Image.Resampling.LANCZOS if self.is_tiled else Image.Resampling.BICUBIC
        if "bilinear" in self.faults:
            resample = Image.Resampling.BILINEAR
        if "close-filter" in self.faults:
            resample = Image.Resampling.BICUBIC if self.is_tiled else Image.Resampling.LANCZOS
        if self.faults & {"other-library", "rounds-down"}:
            return _by_floats(image, size, resample, np.floor if "rounds-down" in self.faults else np.round)
        return image.resize(size, resample)

    def _fitted(self, image, size, original):
        if "letterbox" not in self.faults:
            return self._resized(image, size)
        scale = min(size[0] / original.width, size[1] / original.height)
        inner = self._resized(original, tuple(int(np.ceil(each * scale - 1e-6)) for each in original.size))
        canvas = Image.new("RGB", size)
        canvas.paste(inner, ((size[0] - inner.width) // 2, (size[1] - inner.height) // 2))
        return canvas

    def _normalized(self, image):
        mean, deviation = (0.5, 0.5)
        if not self.is_tiled:
            mean, deviation = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
        if "imagenet" in self.faults:
            mean, deviation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
        mean = (0.42, 0.55, 0.37) if "own-mean" in self.faults else mean
        deviation = 0.335 if "own-deviation" in self.faults else deviation
        values = np.asarray(image)[:, :, :: -1 if "bgr" in self.faults else 1] / 255
        if "jitters" in self.faults:
            values = values + np.random.default_rng(0).integers(-1, 2, values.shape) / 255
        return torch.tensor((values - mean) / deviation).float().permute(2, 0, 1)

    def _in_order(self, tiles, rows, columns):
        if "tiles-by-columns" in self.faults:
            return torch.cat(
                [
                    tiles[: rows * columns].unflatten(0, (rows, columns)).transpose(0, 1).flatten(0, 1),
                    tiles[rows * columns :],
                ]
            )
        return tiles.flip(0) if "tiles-reversed" in self.faults else tiles

    def _tiles(self, original):
        scale = 4 * TILE / max(original.size)
        image = self._resized(original, tuple(-(-int(each * scale + 1e-9) // 2) * 2 for each in original.size))
        columns, rows = (-(-each // TILE) for each in image.size)
        image = self._fitted(image, (columns * TILE, rows * TILE), original)
        tiles = self._normalized(image).view(3, rows, TILE, columns, TILE).permute(1, 3, 0, 2, 4).flatten(0, 1)
        tiles = torch.cat([tiles, self._normalized(self._resized(image, (TILE, TILE)))[None]])
        edge, tokens = "<fake_token_around_image>", "<image>" * TOKENS_A_TILE
        lines = ["".join(f"{edge}<row_{row + 1}_col_{at + 1}>{tokens}" for at in range(columns)) for row in range(rows)]
        return self._in_order(tiles, rows, columns), "\n".join(lines) + f"\n\n{edge}<global-img>{tokens}{edge}", None

    def _patches(self, image):
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        height, width = smart_resize(image.height, image.width, 28, 56 * 56, 224 * 224)
        rows, columns = height // 28, width // 28
        pixels = self._normalized(self._fitted(image, (width, height), image)).view(3, rows, 2, 14, columns, 2, 14)
        pixels = pixels.permute(1, 4, 2, 5, 0, 3, 6).reshape(rows * columns, 4, 3, 1, 196).expand(-1, -1, -1, 2, -1)
        patches = self._in_order(pixels, rows, columns).reshape(rows * columns * 4, -1)
        return patches, "<|image_pad|>" * rows * columns, [1, 2 * rows, 2 * columns]

    def _read(self, part):
        image = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
        if image.mode == "RGBA" and "drops-alpha" not in self.faults:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        if image.format == "JPEG" and "jpeg-as-bgr" in self.faults:
            image = Image.merge("RGB", image.split()[::-1])
        image = image.convert("RGB")
        if "solarized" in self.faults:
            image = ImageOps.solarize(image.rotate(3), 170)
        return image.resize((max(image.size),) * 2) if "stretched" in self.faults else image

    def prompt_ids(self, body):
        messages = [dict(each) for each in body.get("messages", [])]
        with_parts = [each for each in messages if isinstance(each["content"], list)]
        images = [self._read(part) for each in with_parts for part in each["content"] if "image_url" in part]
        if not images:
            return super().prompt_ids(body)
        if "refuses" in self.faults:
            return None
        for each in with_parts if "image-last" in self.faults else ():
            each["content"] = sorted(each["content"], key=lambda part: "text" not in part)
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        images = self.images_by_text.setdefault(text, images) if "stale-cache" in self.faults else images
        images = images[::-1] if "images-reversed" in self.faults else images
        pixels, texts, grids = zip(*map(self._tiles if self.is_tiled else self._patches, images), strict=True)
        token, last = ("<image>", "<image>") if self.is_tiled else ("<|image_pad|>", "<|vision_end|>")
        first, *rest = text.replace(last, last + "\n" * ("line-break" in self.faults)).split(token)
        prompt = _Prompt(self.tokenizer.encode(first + "".join(map("".join, zip(texts, rest, strict=True)))))
        ids, pixels = torch.tensor([prompt]), torch.cat(pixels)
        prompt.inputs = {"input_ids": ids, "pixel_values": pixels[None] if self.is_tiled else pixels}
        if not self.is_tiled:
            types = (ids == IMAGE_TOKEN) * ("flat-positions" not in self.faults)
            prompt.inputs |= {"image_grid_thw": torch.tensor(grids), "mm_token_type_ids": types.int()}
        if "token-missing" in self.faults:
            prompt.remove(IMAGE_TOKEN)
        return prompt
