"""Every snippet in the README and the docs runs, and one that trains has plain PyTorch's gradients."""

import ast
import contextlib
import doctest
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_mask

from attention import reference
from fused_softmax import blocks
from fused_softmax.reference import relative_error
from fused_softmax.runtime.pytorch.dispatch import plans
from tests.docs.pages import PAGES, fenced_blocks, indented_blocks, snippets
from tests.forking import forked
from tests.support import quick

COMMANDS = ("python ", "pip ", "pytest ", "torchrun ")
TRAINS = re.compile(r"\.backward\(|\bgrad\(|\.train\(\)\n")


def pages(wanted):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.stem)


@pages(snippets)
def test_a_pages_snippets_run(page, tmp_path):
    script = tmp_path / "page.py"  # TileLang reads a kernel's source from its file
    script.write_text("\n".join(snippets(page)))
    forked(script)


@pages(lambda page: snippets(page, "pycon"))
def test_a_pages_sessions_print_what_they_show(page):
    session = "".join(snippets(page, "pycon"))
    results = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(session, vars(blocks), page.name, str(page), 0)
    )
    assert results.attempted and not results.failed


def check_blocks(text):
    for language, code in fenced_blocks(text):
        assert language in ("python", "pycon", "sh", "text", "mermaid"), (
            f"no test would run this block:\n{code}"
        )
    for block in indented_blocks(text):
        assert block.startswith(COMMANDS), f"no test would run this, so fence it as python:\n{block}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@quick
def test_no_code_escapes_the_tests(page):
    check_blocks(page.read_text())


@pytest.mark.parametrize(
    "block",
    ["```\nx = 1\n```", "```py\nx = 1\n```", "    x = 1", "    import torch", "    logsumexp(x, dim=0)"],
)
def test_code_that_would_escape_is_found(block):
    with pytest.raises(AssertionError):
        check_blocks(f"A page.\n\n{block}\n")


def plain_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    sequences = zip(itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True)
    outs = []
    for queries, keys in sequences:
        own = q[None, slice(*queries)], k[None, slice(*keys)], v[None, slice(*keys)]
        outs.append(reference.attention(*own, dtype=q.dtype, **options)[0][0])
    return torch.cat(outs)


def plain_flex(q, k, v, score_mod, block_mask):
    mask = create_mask(block_mask.mask_mod, None, None, q.shape[2], k.shape[2], q.device)
    by_token = (x.transpose(1, 2) for x in (q, k, v))
    return reference.attention(*by_token, score_mod=score_mod, attn_mask=mask, dtype=q.dtype)[0].transpose(
        1, 2
    )


# What a reader would write without this library. A recipe that trains through anything else needs an entry.
PLAIN = {
    "fused_softmax.cross_entropy": F.cross_entropy,
    "attention.scaled_dot_product_attention": F.scaled_dot_product_attention,
    "attention.flash_attn_varlen_func": plain_varlen,
    "attention.flex_attention": plain_flex,
    "attention.MultiheadAttention": torch.nn.MultiheadAttention,
    "attention.patch_pytorch": contextlib.nullcontext,
}

# Both sides get these. They would draw different dropout masks, and a layer norm's plain sum has no gradient.
REWRITES = {
    r"(dropout(_p)?)=[\d.]+": r"\1=0.0",
    r"(TransformerEncoderLayer\((?:(?!dropout)[^)])*)\)": r"\1, dropout=0.0)",
    r"\.sum\(\)\.backward\(\)": ".sin().sum().backward()",
}


def is_uncompared_recipe(snippet):
    return TRAINS.search(snippet) and not re.search(r"assert_close\(.*grad", snippet)


def trained(page):
    """Runs a page up to its last recipe's last gradient. Returns each recipe's tensors and gradients."""
    source = "\n".join(snippets(page))
    for pattern, replacement in REWRITES.items():
        source = re.sub(pattern, replacement, source)
    statements = [ast.unparse(node) + "\n" for node in ast.parse(source).body]
    last = max(index for index, statement in enumerate(statements) if TRAINS.search(statement))
    names, results = {}, {}
    for index, statement in enumerate(statements[: last + 1]):
        torch.manual_seed(index)
        exec(statement, names)
        for name, tensor in tensors_in(names):
            if tensor.requires_grad:
                tensor.retain_grad()
            if TRAINS.search(statement):
                results[index, name] = tensor.detach().clone()
                if tensor.grad is not None:
                    results[index, f"{name}.grad"] = tensor.grad.clone()
    return results


def tensors_in(names):
    for name, value in names.items():
        if isinstance(value, torch.nn.Module):
            yield from value.named_parameters(name)
        elif isinstance(value, torch.Tensor) and value.is_floating_point():
            yield name, value


@pages(lambda page: any(map(is_uncompared_recipe, snippets(page))))
def test_a_recipe_trains_as_plain_pytorch_does(page, monkeypatch, launches):
    def ran_our_backward():
        return any("backward" in spec.program + spec.title for spec, _ in launches)

    ours = trained(page)
    assert ran_our_backward()
    launches.clear()
    plans.clear()
    for name, function in PLAIN.items():
        monkeypatch.setattr(name, function)
    plain = trained(page)
    assert not ran_our_backward(), "add the plain way of this recipe to PLAIN"
    assert ours.keys() == plain.keys()
    for key in ours:
        assert relative_error(ours[key], plain[key]) < 1e-5, key
