"""Every scheduler that can drive one of the tiny pipelines resumes exactly."""

import diffusers as d
import pytest

from tests.support import tiny, tiny_media
from tests.tasks.replay.helpers import check_resumes_exactly

ALL = sorted(name for name in dir(d) if name.endswith("Scheduler"))
# The others run in the quickest pipeline, DDPMPipeline, which always passes a generator.
TAKE_NO_GENERATOR = """DDIMInverse DEISMultistep HeunDiscrete IPNDM KDPM2Discrete LMSDiscrete PNDM UniPCMultistep"""
PIPELINES = {
    **{f"{name}Scheduler": tiny.sd for name in TAKE_NO_GENERATOR.split()},
    "FlowMapEulerDiscreteScheduler": tiny.sd3,
    "CogVideoXDPMScheduler": tiny_media.cogvideox,
}
NEED_TORCHSDE = "CosineDPMSolverMultistep DPMSolverSDE"
NEED_A_LOOP_OF_THEIR_OWN = """Amused BlockRefinement DDPMWuerstchen DiscreteDDIM EntropyBound Helios HeliosDMD KarrasVe
    Piflow RFD4Proteina RePaint SCM ScoreSdeVe VQDiffusion"""
LEFT_OUT = f"{NEED_TORCHSDE} {NEED_A_LOOP_OF_THEIR_OWN}".split()


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in ALL if name.removesuffix("Scheduler") not in LEFT_OUT])
def test_scheduler(name, tmp_path):
    def build():
        pipe, arguments = PIPELINES.get(name, tiny.ddpm)()
        pipe.scheduler = getattr(d, name)()
        return pipe, arguments

    check_resumes_exactly(build, tmp_path)
