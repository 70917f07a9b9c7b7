"""Gradients, dropout and batch norm under `torch.compile`, against eager PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def training(inference):
    with torch.enable_grad():
        yield


def compiled(function, dynamic=False, **options):
    options = {"fallback": False, **options}
    return torch.compile(
        function, backend="rabbet", fullgraph=True, dynamic=dynamic, options=options
    )


def check(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def check_gradients(fast, function, inputs, tolerance=1e-4):
    """Of the floating-point `inputs`, and of a module's parameters, for a random cotangent."""
    wanted = [x for x in inputs if x.requires_grad]
    wanted += function.parameters() if isinstance(function, nn.Module) else []
    actual, expected = fast(*inputs), function(*inputs)
    check(actual, expected, tolerance)
    cotangent = torch.randn_like(expected)
    check(*(torch.autograd.grad(y, wanted, cotangent) for y in (actual, expected)), tolerance)


def attend(q, k, v, **options):
    return functional.scaled_dot_product_attention(q, k, v, **options)


def hiding(rows, keys):
    """A mask whose first row hides every key."""
    return torch.arange(rows)[:, None] * (torch.arange(keys) + 1) % 3 > 0


IMAGES, LABELS = (2, 4, 7, 6), torch.tensor([1, 0, -100, 4])
QUICK = {
    "convolution": (lambda x, w, b: torch.conv2d(x, w, b, 2, 1), IMAGES, (6, 4, 3, 3), 6),
    "max pool": (lambda x: functional.max_pool2d(x.relu(), 3, 2, 1), IMAGES),
    "masked attention": (lambda *qkv: attend(*qkv, attn_mask=hiding(5, 5)), *[(2, 2, 5, 8)] * 3),
    "embedding": (lambda w: functional.embedding(LABELS.abs() % 4, w, padding_idx=1), (5, 3)),
    "cross entropy": (lambda x: functional.cross_entropy(x, LABELS, label_smoothing=0.1), (4, 5)),
}
SLOW = {
    "weight alone": (lambda w: torch.conv2d(torch.ones(IMAGES).cumsum(2), w), (3, 4, 2, 2)),
    "grouped": (lambda x, w: torch.conv2d(x, w, None, (1, 2), 2, (2, 1), 2), IMAGES, (6, 2, 3, 2)),
    "depthwise": (lambda x, w: torch.conv2d(x, w, None, 1, 1, 1, 4), IMAGES, (4, 1, 3, 3)),
    "transposed": (
        lambda x, w, b: torch.conv_transpose2d(x, w, b, 2, 1, 1, 2),
        *(IMAGES, (4, 3, 3, 3), 6),
    ),
    "one axis": (lambda x, w: torch.conv1d(x, w, stride=3), (2, 3, 11), (4, 3, 4)),
    "three axes": (lambda x, w: torch.conv3d(x, w, padding=1), (1, *IMAGES), (3, 2, 2, 3, 1)),
    "average pool": (lambda x: functional.avg_pool2d(x, 3, 2, 1, True, False), IMAGES),
    "adaptive average": (lambda x: functional.adaptive_avg_pool2d(x, (3, 4)), IMAGES),
    "adaptive max": (lambda x: functional.adaptive_max_pool2d(x, (3, 4)), IMAGES),
    "pools of volumes": (lambda x: functional.avg_pool3d(functional.max_pool3d(x, 2), 2), IMAGES),
    "resize": (lambda x: functional.interpolate(x, scale_factor=1.5, mode="bilinear"), IMAGES),
    "padding": (lambda x: functional.pad(x, (1, 2, 3, 0), "replicate"), IMAGES),
    "long causal": (lambda *qkv: attend(*qkv, is_causal=True), *[(1, 2, 301, 8)] * 3),
    "shared keys": (
        lambda *qkv: attend(*qkv, enable_gqa=True, scale=0.3),
        *((2, 4, 3, 8), (2, 2, 7, 8), (2, 2, 7, 8)),
    ),
    "learnt bias": (lambda q, bias: attend(q, q, q, attn_mask=bias), (2, 2, 5, 8), (2, 5, 5)),
    "layer norm": (lambda x, w, b: functional.layer_norm(x, [7, 6], w, b), IMAGES, (7, 6), (7, 6)),
    "group norm": (lambda x, w, b: functional.group_norm(x, 2, w, b), IMAGES, 4, 4),
    "instance norm": (lambda x, w: functional.instance_norm(x, weight=w), IMAGES, 4),
    "rms norm": (lambda x, w: functional.rms_norm(x, [6], w), IMAGES, 6),
    "frozen batch norm": (
        lambda x, w: functional.batch_norm(x, torch.ones(4), torch.arange(1.0, 5), w),
        *(IMAGES, 4),
    ),
    "losses": (
        lambda x, y: (
            functional.mse_loss(x, y)
            + functional.l1_loss(x, y)
            + functional.huber_loss(x, y)
            + functional.binary_cross_entropy_with_logits(x, y.sigmoid())
            + functional.binary_cross_entropy(x.sigmoid(), y.sigmoid().detach())
            + functional.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean")
        ),
        *((4, 5), (4, 5)),
    ),
    "pixels' labels": (
        lambda x: functional.cross_entropy(x, torch.arange(84).view(2, 7, 6) % 4),
        IMAGES,
    ),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
def test_a_layers_gradients(name):
    function, *shapes = (QUICK | SLOW)[name]
    check_gradients(compiled(function), function, leaves(*shapes))


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_gradients_on_the_simulator(name):
    function, *shapes = QUICK[name]
    check_gradients(compiled(function, device="sim"), function, leaves(*shapes))


def test_training_follows_eager_and_compiles_once(compiles):
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    twin = copy.deepcopy(model)
    fast = compiled(model, dynamic=True)
    optimisers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, twin)]
    for batch in (4, 6, 9, 6):
        x, labels = torch.randn(batch, 5), torch.randint(3, [batch])
        for module, optimiser in zip((fast, twin), optimisers, strict=True):
            optimiser.zero_grad()
            functional.cross_entropy(module(x), labels).backward()
            optimiser.step()
    check(model.state_dict(), twin.state_dict())
    assert len(compiles) == 2


def test_batch_norm_keeps_its_statistics_without_gradients():
    layer, twin, x = nn.BatchNorm2d(4), nn.BatchNorm2d(4), torch.randn(IMAGES) + 3
    with torch.no_grad():
        check(compiled(layer)(x), twin(x))
    check(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_has_a_fresh_mask_which_backward_shares(is_checkpointed):
    def drop(x):
        return functional.dropout(x, 0.25).sin(), functional.dropout(x, 0.25).sin()

    fast = compiled(
        (lambda x: checkpoint(drop, x, use_reentrant=False)) if is_checkpointed else drop
    )
    x = torch.full([100, 200], 0.75, requires_grad=True)
    torch.manual_seed(1)
    outputs = [*fast(x), *fast(x)]
    masks = torch.stack(outputs).flatten(1) != 0
    check(masks.float().mean(1), torch.full([4], 0.75), 0.01)
    neighbours = torch.cat([masks, masks[:1].roll(1), masks[:1].roll(200)])
    check(torch.corrcoef(neighbours.float()), torch.eye(6), 0.03)
    for y, mask in zip(outputs, masks, strict=True):
        expected = (x * mask.view_as(x) / 0.75).sin()
        check(y, expected)
        check(*(torch.autograd.grad(z.sum(), x, retain_graph=True) for z in (y, expected)))
    torch.manual_seed(1)
    assert torch.equal(fast(x)[0], outputs[0])


def test_dropout_of_channels_of_all_and_of_none():
    def drop(x):
        return (
            functional.dropout2d(x, 0.5),
            functional.dropout(x, 1.0),
            functional.dropout(x, 1e-12),
        )

    with torch.no_grad():
        channels, nothing, everything = compiled(drop, dynamic=True)(torch.ones(30, 40, 2, 3))
    assert channels.unique().tolist() == [0, 2] and not channels.std((2, 3)).any()
    assert channels.mean() == pytest.approx(1, abs=0.1)
    assert not nothing.any() and everything.all()


def test_a_dropout_layer_is_compiled_once_for_all_sizes(compiles):
    fast = compiled(nn.Dropout(0.3), dynamic=True)
    for rows in (50, 77):
        x = torch.ones(rows, 99, requires_grad=True)
        (y := fast(x)).sum().backward()
        check(x.grad, y.detach())
        check(y.mean().item(), 1.0, 0.03)
    assert len(compiles) == 2


@pytest.mark.slow
def test_dropout_within_attention_is_that_of_its_gradient():
    fast = compiled(lambda q, v: attend(q, q, v, dropout_p=0.5))
    (q,), v = leaves((2, 2, 8, 8)), torch.eye(8).repeat(2, 2, 1, 1).requires_grad_()
    weights = fast(q, v)
    expected = ((q @ q.mT / 8**0.5).softmax(-1) * (weights != 0) * 2) @ v
    check(weights, expected)
    check(*(torch.autograd.grad(y.square().sum(), (q, v)) for y in (weights, expected)))
    assert 0.3 < (weights == 0).float().mean() < 0.7


@pytest.mark.slow
def test_an_operator_that_is_left_to_pytorch_has_its_gradient():
    def function(x):
        return torch.linalg.inv(x @ x.T + torch.eye(4)).tanh()

    with pytest.warns(UserWarning, match=r"PyTorch runs aten\._?linalg"):
        check_gradients(compiled(function, fallback=True), function, leaves((4, 4)))


@pytest.mark.slow
def test_autocast():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.GELU(), nn.Linear(4, 3), nn.LayerNorm(3))
    with torch.autocast("cpu", torch.bfloat16):
        check_gradients(compiled(model), model, leaves(IMAGES), 0.2)


@pytest.mark.slow
def test_a_transformer_at_free_sizes(compiles):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    model = transformers.BertForMaskedLM(config).eval()
    fast = compiled(model, dynamic=True)
    for batch, length in [(2, 7), (3, 150)]:
        ids = torch.randint(99, (batch, length))
        mask = (torch.arange(length) < torch.randint(1, length, (batch, 1))).long()
        losses = [module(ids, mask, labels=ids).loss for module in (fast, model)]
        check(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses), 1e-5)
    assert len(compiles) == 2


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_residual_network(dynamic, compiles):
    import transformers

    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    config = transformers.ResNetConfig(problem_type="single_label_classification", **sizes)
    model = transformers.ResNetForImageClassification(config).train()
    twin, fast = copy.deepcopy(model), compiled(model, dynamic)
    for batch, side in [(4, 32), (5, 40) if dynamic else (4, 32)]:
        x, labels = torch.randn(batch, 3, side, side), torch.randint(2, [batch])
        for module in (fast, twin):
            module(x, labels).loss.backward()
    check(*([p.grad for p in each.parameters()] for each in (model, twin)), 1e-3)
    check(model.state_dict(), twin.state_dict())
    assert len(compiles) == 2


def test_a_saved_activation_may_have_an_operators_name():
    module = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
    check_gradients(compiled(module), module, [torch.tensor([1, 7, 1])])


def test_an_input_can_still_be_resized():
    x = torch.ones(4)
    check(compiled(lambda x: x * 2)(x), x * 2)
    assert x.resize_(400).shape == (400,)
