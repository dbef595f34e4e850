"""Images of noise, and prompts that hold them."""

import numpy as np
import PIL.Image

IMAGE_MARKERS = "<|begin_of_image|><|image|><|end_of_image|>"


def noise_image(seed, width, height):
    return PIL.Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1")
    )


def image_prompt(text, *images):
    return {"prompt": text, "multi_modal_data": {"image": list(images)}}
