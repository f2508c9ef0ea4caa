"""A `score` function that needs no model. A real one might ask CLIP how well the picture fits row["prompt"]."""

import numpy as np


def score(picture, row):
    grey = np.asarray(picture.convert("L")) / 255
    return {"contrast": grey.std(), "sharpness": np.abs(np.diff(grey)).mean()}
