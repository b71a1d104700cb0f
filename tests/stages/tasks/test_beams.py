import pytest
import torch

from stages.tasks.beams import TOP_K_GROUP_COUNT, select_top_k


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("vocab_size", "count"), [(20, 5), (256, 5), (1003, 9), (1003, 200)])
def test_select_top_k_equals_a_full_ranking(vocab_size, count, dtype):
    torch.manual_seed(0)
    logits = torch.randn(70, vocab_size).to(dtype)
    banned_ids = torch.tensor([0, 3])
    logits[0, 3::TOP_K_GROUP_COUNT] += 9  # the best are all in one group, and one of them is banned
    log_probabilities = logits.float().log_softmax(1).index_fill(1, banned_ids, -torch.inf)
    actual, token_ids = select_top_k(logits, count, banned_ids)
    expected = log_probabilities.topk(count).values
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(log_probabilities.gather(1, token_ids), expected)
    assert token_ids.sort().values.diff().all()
