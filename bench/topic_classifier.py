"""A topic classifier to compare with: logistic regression on a small encoder's embeddings."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
import transformers

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
C = 10.0
"""The inverse weight of the L2 penalty."""


def fit_classifier(train: Mapping[str, bool]) -> Callable[[Sequence[str]], dict[str, float]]:
    """Logistic regression on mean embeddings. A text to allow scores higher."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    encoder = transformers.AutoModel.from_pretrained(ENCODER)

    @torch.no_grad()
    def embed_texts(texts: Sequence[str]) -> torch.Tensor:
        means = []
        for chunk in itertools.batched(texts, 32):
            batch = tokenizer(list(chunk), padding=True, return_tensors="pt")
            mask = batch.attention_mask.unsqueeze(-1)
            means.append((encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
        return torch.nn.functional.normalize(torch.cat(means))

    inputs, labels = embed_texts(list(train)), torch.tensor(list(train.values())).float()
    linear = torch.nn.Linear(inputs.shape[1], 1)
    optimizer = torch.optim.LBFGS(linear.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        data_loss = torch.nn.BCEWithLogitsLoss(reduction="sum")(linear(inputs)[:, 0], labels)
        total: torch.Tensor = data_loss + linear.weight.square().sum() / (2 * C)
        torch.autograd.backward(total)
        return total

    optimizer.step(compute_loss)
    return lambda texts: dict(zip(texts, linear(embed_texts(texts))[:, 0].tolist(), strict=True))
