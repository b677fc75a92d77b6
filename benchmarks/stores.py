"""What a store costs, and a data set's influence scores beside kronfluence and TRAK."""

from __future__ import annotations

import copy
import logging
import re
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import functional_grads as fg
from benchmarks import harness
from benchmarks.harness import Call

Lines = Iterator[list[Any]]

TEXTS, TOKENS = 8, 64
"""Of one batch for distilgpt2."""
PROJECTED = 1024
LETTERS = " abcdefghijklmnopqrstuvwxyz"
HALVES = 50


def scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder on the working directory's disk, since /tmp may be in memory."""
    return tempfile.TemporaryDirectory(dir=".", prefix=".scratch")


def features(batches: int, stored: bool, device: torch.device) -> Call:
    """`project(1024)` over all of distilgpt2's weights. Each call begins a new store."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    f, params = fg.make_pure(model.to(device).eval())

    def loss(params: Any, ids: Tensor) -> Tensor:
        return f(params, ids, labels=ids, use_cache=False).loss

    transform = fg.per_sample_grad(loss, reduce=fg.reduce.project(PROJECTED))
    shape, seeded = (batches, TEXTS, TOKENS), torch.Generator().manual_seed(0)
    ids = list(torch.randint(model.config.vocab_size, shape, generator=seeded))

    def call() -> Tensor:
        with scratch() as path:
            store = path if stored else None
            return fg.over_batches(transform, ids, progress=False, store=store)(params)

    return call


def store_time(options: Namespace) -> Lines:
    calls = {stored: features(4, stored, options.device) for stored in (False, True)}
    torch.testing.assert_close(calls[True](), calls[False]().cpu())
    seconds = harness.medians(calls, options.device, options.repeats, warm_up=False)
    name = f"distilgpt2, {4 * TEXTS} texts"
    yield [name, "time with `store` over time without", seconds[True] / seconds[False], "≤ 1.05"]


def store_memory(options: Namespace) -> Lines:
    device = options.device
    few, many = (harness.peak_memory(features, n, True, device, device=device) for n in (1, 10))
    name = f"distilgpt2, {TEXTS} and {10 * TEXTS} texts"
    yield [name, f"peak memory over the first, of {few / 1e6:.0f} MB", many / few, "flat"]


class Problem(NamedTuple):
    """Which training samples bear on each query, through the model's trainable weights."""

    model: nn.Module
    train: tuple[Tensor, Tensor]
    queries: tuple[Tensor, Tensor]
    batch: int

    def batches(self) -> list[tuple[Tensor, ...]]:
        return list(zip(*(own.split(self.batch) for own in self.train), strict=True))


def summed_loss(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), y.flatten(), reduction="sum")


def digits(device: torch.device) -> Problem:
    """A small CNN, trained on scikit-learn's digits."""
    from sklearn.datasets import load_digits

    data = load_digits()
    x = torch.tensor(data.images, dtype=torch.float32, device=device)[:, None] / 16
    y = torch.tensor(data.target, device=device)
    convolutions = [nn.Conv2d(1, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 1, 1), nn.ReLU()]
    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)]
    model = nn.Sequential(*convolutions, *head).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(1536, (100, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return Problem(model.eval(), (x[:1536], y[:1536]), (x[-32:], y[-32:]), 256)


class NextLetter(nn.Module):
    """A small language model: two layers on fixed embeddings of the last four letters."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("embedding", torch.randn(len(LETTERS), 12))
        self.layers = nn.Sequential(nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, len(LETTERS)))

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.embedding[ids].flatten(-2))


def trained(x: Tensor, y: Tensor) -> nn.Module:
    """From the same start every time, so that only the data differs."""
    torch.manual_seed(0)
    model = NextLetter().to(x.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=1e-3)
    for _ in range(100):
        optimizer.zero_grad()
        (summed_loss(model(x), y) / y.numel()).backward()
        optimizer.step()
    return model.eval()


def texts(device: torch.device) -> Problem:
    """`NextLetter`, trained on 512 texts of 32 letters from Python's own manual."""
    from pydoc_data.topics import topics

    words = re.findall("[a-z]+", " ".join(topics.values()).lower())
    ids = torch.tensor([LETTERS.index(letter) for letter in " ".join(words)], device=device)
    pieces = ids[: len(ids) // 36 * 36].view(-1, 36)
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))[:528]]
    x, y = pieces[:, :-1].unfold(1, 4, 1).contiguous(), pieces[:, 4:].contiguous()
    return Problem(trained(x[:512], y[:512]), (x[:512], y[:512]), (x[512:], y[512:]), 128)


def against_retraining(problem: Problem) -> Callable[[Tensor], float]:
    """How well scores predict the queries' losses after training on random halves of the data.

    A half's prediction is minus the sum of its samples' scores (the linear datamodeling score).
    """
    x, y = problem.train
    draws = torch.rand(HALVES, len(x), generator=torch.Generator().manual_seed(0))
    halves = draws.argsort(1) < len(x) // 2
    models = (trained(x[half], y[half]).requires_grad_(False) for half in halves)
    losses = [torch.vmap(summed_loss)(m(problem.queries[0]), problem.queries[1]) for m in models]
    return lambda scores: agreement(-halves.double() @ scores.cpu().double(), torch.stack(losses))


def exact_scores(problem: Problem) -> tuple[dict[str, Tensor], float]:
    """From the plain loop's rows `G` and `Q`: `G Qᵀ`, and `G (GᵀG / N + damping)⁻¹ Qᵀ`.

    The damping, which is given too, is a tenth of the mean eigenvalue, as is usual.
    """
    model = problem.model
    weights = [p for p in model.parameters() if p.requires_grad]

    def rows(x: Tensor, y: Tensor) -> Tensor:
        out = weights[0].new_empty(len(x), sum(map(torch.numel, weights)))
        for n, row in enumerate(out):
            grads = torch.autograd.grad(summed_loss(model(x[n, None]), y[n, None]), weights)
            torch.cat([grad.flatten() for grad in grads], out=row)
        return out

    train, queries = rows(*problem.train), rows(*problem.queries)
    gram, dots = 0, 0
    for g, q in zip(train.split(2**14, 1), queries.split(2**14, 1), strict=True):
        gram, dots = gram + g.double() @ g.double().T, dots + g.double() @ q.double().T
    damping = 0.1 * gram.trace().item() / train.numel()
    return {"dot": dots, "influence": solved(gram, dots, damping)}, damping


def solved(gram: Tensor, dots: Tensor, damping: float) -> Tensor:
    """`G (GᵀG / N + damping)⁻¹ Qᵀ = (G Gᵀ / N + damping)⁻¹ G Qᵀ`."""
    eye = torch.eye(len(gram), dtype=torch.float64, device=gram.device)
    return torch.linalg.solve(gram.double() / len(gram) + damping * eye, dots.double())


def ours(problem: Problem, damping: float) -> dict[str, Call]:
    """Each goes from the model to the scores, and writes to disk what its peer does."""
    f, params = fg.make_pure(problem.model)

    def loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
        return summed_loss(f(params, x), y)

    def of_queries(reduce: Any = None) -> Any:
        return fg.per_sample_grad(loss, reduce=reduce)(params, *problem.queries)

    def of_train(reduce: Any) -> Any:
        transform = fg.per_sample_grad(loss, reduce=reduce)
        with scratch() as path:
            return fg.over_batches(transform, problem.batches(), progress=False, store=path)(params)

    def dot(metric: Any = None) -> Tensor:
        return of_train(fg.reduce.dot(of_queries(), stacked=True, metric=metric))

    def through_gram() -> Tensor:
        reduce = {"gram": fg.reduce.gram(), "dots": fg.reduce.dot(of_queries(), stacked=True)}
        return solved(*of_train(reduce).values(), damping)

    def projected(dim: int) -> Tensor:
        rows, queries = (own(fg.reduce.project(dim)).cpu() for own in (of_train, of_queries))
        return solved(rows @ rows.T, rows @ queries.T, damping)

    def through_operator() -> Tensor:
        def with_logits(params: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            return summed_loss(logits := f(params, x), y) / len(problem.train[0]), logits

        fisher = fg.gauss_newton_operator(with_logits)(params, *problem.train)
        inverse = of_train(fg.reduce.kronecker()).inverse(damping)
        queries = of_queries(fg.reduce.flat()).T
        found = fisher.solve(queries, damping, preconditioner=inverse, tol=0.03)
        return of_train(fg.reduce.flat()) @ found.cpu()

    return {
        "dot": dot,
        "operator": through_operator,
        "kronecker": lambda: dot(of_train(fg.reduce.kronecker()).inverse(damping)),
        "gram": through_gram,
        "project": lambda: projected(PROJECTED),
        "wider": lambda: projected(4 * PROJECTED),
    }


def kronfluence(problem: Problem, damping: float, strategy: str) -> Call:
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model

    tracked = [
        name
        for name, module in problem.model.named_modules()
        if any(p.requires_grad for p in module.parameters(recurse=False))
    ]

    class Loss(Task):
        def compute_train_loss(self, batch: Any, model: nn.Module, sample: bool = False) -> Tensor:
            return summed_loss(model(batch[0]), batch[1])

        def compute_measurement(self, batch: Any, model: nn.Module) -> Tensor:
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self) -> list[str]:
            return tracked

    model, cpu = prepare_model(copy.deepcopy(problem.model), Loss()), problem.train[0].is_cpu
    train, queries = TensorDataset(*problem.train), TensorDataset(*problem.queries)
    if strategy == "kfac":  # its factors are means over tokens, and all others over samples
        damping /= problem.train[1][0].numel()
    factors = FactorArguments(strategy, use_empirical_fisher=True)

    def call() -> Tensor:
        with scratch() as path:
            analyzer = Analyzer("job", model, Loss(), cpu=cpu, disable_tqdm=True, output_dir=path)
            analyzer.fit_all_factors("factors", train, problem.batch, factor_args=factors)
            analyzer.compute_pairwise_scores(
                *("scores", "factors", queries, train, len(queries), problem.batch),
                score_args=ScoreArguments(damping_factor=damping),
            )
            return analyzer.load_pairwise_scores("scores")["all_modules"].T

    return call


def trak(problem: Problem, damping: float) -> Call:
    from trak import TRAKer
    from trak.modelout_functions import AbstractModelOutput

    class Loss(AbstractModelOutput):
        def __init__(self) -> None:
            pass

        def get_output(
            self, model: nn.Module, weights: Any, _: Any, x: Tensor, y: Tensor
        ) -> Tensor:
            return summed_loss(torch.func.functional_call(model, weights, x[None]), y[None])

        def get_out_to_loss_grad(self, model: nn.Module, *args: Any) -> Tensor:
            return torch.ones(len(args[-1][0]), 1)

    model, (count, device) = problem.model, (len(problem.train[0]), problem.train[0].device)
    # It adds this to the sum of its features' squares, which it has scaled by the weights' number.
    ridge = damping * count * PROJECTED / sum(p.numel() for p in model.parameters())
    options = {"proj_dim": PROJECTED, "use_half_precision": False, "lambda_reg": ridge}

    def call() -> Tensor:
        with scratch() as path:
            scorer = TRAKer(
                model,
                Loss(),
                count,
                path,
                device=device.type,
                logging_level=logging.ERROR,
                **options,
            )
            scorer.load_checkpoint(model.state_dict(), model_id=0)
            for batch in problem.batches():
                scorer.featurize(batch, num_samples=len(batch[0]))
            scorer.finalize_features()
            scorer.start_scoring_checkpoint("job", model.state_dict(), 0, len(problem.queries[0]))
            scorer.score(problem.queries, num_samples=len(problem.queries[0]))
            return torch.tensor(scorer.finalize_scores("job"))

    return call


def agreement(scores: Tensor, exact: Tensor) -> float:
    """Spearman's correlation along axis 0, averaged over the queries."""
    a, b = (
        own.cpu().argsort(0).argsort(0).double() - (len(own) - 1) / 2 for own in (scores, exact)
    )
    return F.cosine_similarity(a, b, 0).mean().item()


def side_by_side(name: str, problem: Problem, options: Namespace) -> Lines:
    exact, damping = exact_scores(problem)
    own = ours(problem, damping)
    contests = {
        "dot": {
            "kronfluence, identity": kronfluence(problem, damping, "identity"),
            "ours, `dot`": own["dot"],
        },
        "influence": {
            "kronfluence, EKFAC": kronfluence(problem, damping, "ekfac"),
            "kronfluence, KFAC": kronfluence(problem, damping, "kfac"),
            "ours, `kronecker`": own["kronecker"],
            "ours, `gram`": own["gram"],
        },
    }
    if name == "texts":
        judges = dict.fromkeys(contests, against_retraining(problem))
        contests["influence"]["ours, `gauss_newton_operator`"] = own["operator"]
    else:
        judges = {kind: partial(agreement, exact=exact[kind]) for kind in contests}
        contests["influence"] |= {
            f"TRAK, {PROJECTED} dimensions": trak(problem, damping),
            f"ours, `project({PROJECTED})`": own["project"],
            f"ours, `project({4 * PROJECTED})`": own["wider"],
        }
    for kind, calls in contests.items():
        found = {who: judges[kind](call()) for who, call in calls.items()}
        seconds = harness.medians(calls, options.device, options.repeats, warm_up=False)
        for who in calls:
            measure = f"{who}: seconds, at a rank correlation of {found[who]:.3f}"
            ahead = who.startswith("ours") and "operator" not in who
            yield [f"{name}, {kind}", measure, seconds[who], "ahead" * ahead]


JOBS = {
    "time": store_time,
    "memory": store_memory,
    "digits": lambda options: side_by_side("digits", digits(options.device), options),
    "texts": lambda options: side_by_side("texts", texts(options.device), options),
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.set_defaults(repeats=3)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    warnings.filterwarnings("ignore", category=FutureWarning, module="kronfluence")
    print(harness.setup(options.device))
    print(harness.table(["job", "measure", "value", "target"], []))
    for job in options.jobs or JOBS:
        for line in JOBS[job](options):
            print(harness.row(line), flush=True)


if __name__ == "__main__":
    main()
