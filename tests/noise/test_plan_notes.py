import numpy as np

import lowlight as ll
from lowlight.api.denoise import plan_denoise


def test_plan_notes_include_the_notes_of_the_noise_fit():
    image = np.random.default_rng(0).normal(100, 3, (96, 96))
    notes = ll.estimate_noise(image).notes
    assert notes
    assert set(notes) <= set(plan_denoise(image).notes)
