"""The route that each awkward model takes in each trial.

The defaults are factors, forward mode for `directions`, and computing and cropping for `patch`. A
model whose samples take the loop says so where it is defined.
"""

from tests.models.awkward import AWKWARD


def _names(text):
    names = set(text.split())
    assert names <= AWKWARD.keys(), names - AWKWARD.keys()
    return names


# Their backward passes cannot run under `vmap`.
PIXELS_LOOP = _names("checkpoint_by_hand function_in_numpy reversible_block saved_tensors_rounded")
# No weight of theirs reaches a known operation as it is, or their backward passes need dense rows.
DENSE = _names("""
    embedding_max_norm_tied
    fixed_strides_of_a_transpose func_grad_inside_forward gradient_inside_forward
    saved_tensor_written_through_data scripted scripted_embedding_with_padding standardised_weight
    strided_view_of_a_weight traced vmap_inside_forward
""")
DENSE_SAMPLES = DENSE | _names("""
    cached_parametrization weight_clamped_in_no_grad weight_data_replaced weight_masked_through_data
""")
# Forward mode would differ from their backward passes, or cannot transpose them.
NO_FORWARD_MODE = _names("""
    embedding_bag_max function_in_numpy function_that_normalises_its_gradient
    saved_tensors_rounded tensor_hook_that_clips
""")
CONES = _names("""
    attention_with_fully_masked_rows attribute_on_a_parameter bound_method branch_in_a_thread
    branch_where_samples_agree branch_where_samples_differ buffer_reassigned builtin_spellings
    cache_filled_at_first_call cached_parametrization checks_for_parameter_class
    checks_its_parameters comparisons_that_return_bool compiled compiled_in_place counter_buffer
    data_parallel detached embedding_bag_max embedding_bag_mean embedding_bag_sparse_sum
    embedding_bags_that_are_ragged_or_empty embedding_max_norm embedding_max_norm_tied
    embedding_padding_idx embedding_scaled_by_frequency embedding_sparse flattened_recurrent_weights
    forward_hooks frozen frozen_for_a_moment generator_of_its_own index_fill_with_a_learnt_value
    inference_mode_block initialised_from_data input_in_place item_of_a_parameter
    kernels_as_an_exported_program_calls_them layer_in_a_list layer_made_in_forward
    layer_moved_to_where_it_is layer_under_two_names mode_switched_in_forward
    model_that_catches_errors no_grad_block numpy_behind_a_fallback numpy_on_a_weight one_hot
    orthogonal out_argument parameter_containers parameter_in_a_closure parameter_in_a_list
    parameter_in_an_object parameters_that_share_storage parametrized plain_tensor_state pruned
    python_state repeat_by_tensor reused saved_tensor_hooks scatter_and_fill seeded_in_forward
    size_from_tensor sliced_and_transposed spectral_norm spectral_norm_called_twice
    spectral_norm_hook standardised_weight state_in_nested_objects state_of_other_kinds
    strided_view_of_a_weight thawed_in_forward tied tied_in_forward transformer
    transformer_encoder_eval unique_and_bincount view_as_its_own_dtype view_of_a_buffer
    view_of_a_parameter_kept_as_attribute weight_clamped_in_no_grad weight_data_replaced
    weight_decay_over_parameters weight_masked_through_data weight_norm weight_norm_hook while_loop
""")


def expected_routes(name, trial):
    """The routes that the trial may take on a CPU."""
    if trial == "patch":
        return {"cone" if name in CONES else "crop"}
    if trial == "directions" and name not in NO_FORWARD_MODE:
        return {"forward"}
    per_sample = trial in ("rows", "norms")
    if AWKWARD[name].loops if per_sample else name in PIXELS_LOOP:
        return {"loop"}
    if trial == "directions" or name in (DENSE_SAMPLES if per_sample else DENSE):
        return {"vectorised"}
    return {"factored"}
