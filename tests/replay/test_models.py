"""Models recorded on one task, and called on other weights and inputs.

`python -m benchmarks.replay proof` runs every model through every trial.
"""

from functools import partial

import pytest

from tests.conformance import zoo
from tests.models import awkward
from tests.replay.proof import prove

pytestmark = pytest.mark.filterwarnings("ignore")

REPLAYED = """
    activation_data_replaced buffer_reassigned checkpoint_reentrant complex_linear
    gradient_inside_forward input_in_place lstm_deep moving_average_through_data out_argument
    parameter_in_a_closure python_state saved_tensor_written_through_data sparse_adjacency
    spectral_norm strided_view_of_a_weight tied transformer weight_data_replaced
    writing_into_a_view_of_zeros
"""
FROZEN = "backward_hook checkpoint_by_hand func_grad_inside_forward implicit_layer straight_through"
RECORDED_AGAIN = "boolean_mask branch_where_samples_differ packed_sequences"
EAGER = """
    backward_hook branch_in_a_thread func_grad_inside_forward function_in_numpy item_of_a_parameter
    legacy_constructors scripted state_of_other_kinds straight_through
"""
WAYS = {"replayed": REPLAYED, "frozen": FROZEN, "recorded again": RECORDED_AGAIN, "eager": EAGER}


@pytest.mark.parametrize(("name", "way"), [(n, way) for way in WAYS for n in WAYS[way].split()])
def test_awkward_model(name, way):
    proof = prove(partial(awkward.build, name), "norms", frozen=way == "frozen")
    assert proof.error < 1e-9
    assert (proof.replayed, len(proof.warnings)) == (way in ("replayed", "frozen"), way == "eager")


@pytest.mark.parametrize("trial", ["pixels", "directions", "patch"])
@pytest.mark.parametrize("name", ["lstm_deep", "spectral_norm"])
def test_other_transforms(name, trial):
    proof = prove(partial(awkward.build, name), trial)
    assert proof.error < 1e-9 and proof.replayed


@pytest.mark.parametrize("name", ["BERT", "ConvNeXt", "GPT-2"])
def test_architecture(name):
    """The text models get another padding mask too."""
    proof = prove(partial(zoo.build, name), "norms")
    assert proof.error < zoo.ARCHITECTURES[name].tolerance and proof.replayed
