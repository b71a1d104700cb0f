from tests.stages.models.causal_checks import assert_cached_logits_equal_uncached, assert_parity_with_transformers


def test_logits_loss_and_gradients_equal_the_reference(toy_stream, prepare_batch):
    assert_parity_with_transformers("gpt", toy_stream, prepare_batch)


def test_a_cache_gives_the_logits_of_one_pass():
    assert_cached_logits_equal_uncached("gpt")
