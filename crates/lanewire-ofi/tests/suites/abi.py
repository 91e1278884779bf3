"""Compares the provider's declarations with libfabric's headers, as the two compilers see them."""

import re
import subprocess
import tempfile
from pathlib import Path

import install
from sandbox import SuiteResults

SOURCE = install.ROOT / "crates/lanewire-ofi/src/abi"
HEADERS = [
    "fabric",
    "fi_atomic",
    "fi_cm",
    "fi_collective",
    "fi_errno",
    "fi_rma",
    "fi_tagged",
    "providers/fi_prov",
]
# C writes these through the provider's declarations, or steps through arrays of them.
EXACT_SIZES = [
    "iovec",
    "fid",
    "fi_provider",
    "fi_cq_tagged_entry",
    "fi_ioc",
    "fi_rma_iov",
    "fi_rma_ioc",
]


def facts() -> list[tuple[str, str, str]]:
    """Each fact is a C expression, a comparison operator and a Rust expression."""
    text = "".join(path.read_text() for path in sorted(SOURCE.glob("*.rs")))
    found = [(name, "==", name) for name in re.findall(r"pub const (\w+):", text)]
    for kind, body in re.findall(r"pub struct (\w+) \{(.*?)\}", text, re.DOTALL):
        found.append(
            (
                f"sizeof(struct {kind})",
                "==" if kind in EXACT_SIZES else ">=",
                f"size_of::<{kind}>()",
            )
        )
        for member in re.findall(r"pub ([\w#]+):", body):
            in_c = member.removeprefix("r#")
            found.append(
                (
                    f"offsetof(struct {kind}, {in_c})",
                    "==",
                    f"std::mem::offset_of!({kind}, {member})",
                )
            )
            found.append(
                (
                    f"sizeof(((struct {kind} *)0)->{in_c})",
                    "==",
                    f"size(|it: &{kind}| &it.{member})",
                )
            )
    return found


def values_in_rust(expressions: list[str]) -> list[str]:
    prints = "".join(f'println!("{{}}", {expression});' for expression in expressions)
    program = f"""#![allow(dead_code)] #[path = "{SOURCE}/mod.rs"] mod abi; use abi::*;
        fn size<S, F>(_: fn(&S) -> &F) -> usize {{ size_of::<F>() }} fn main() {{ {prints} }}"""
    with tempfile.TemporaryDirectory() as scratch:
        binary = Path(scratch) / "values"
        subprocess.run(
            ["rustc", "--edition=2024", "-o", binary, "-"],
            input=program,
            text=True,
            check=True,
        )
        return subprocess.check_output([binary], text=True).split()


def check(results: SuiteResults, _is_slice: bool) -> None:
    install.debian("libfabric-dev")
    claims = facts()
    values = values_in_rust([in_rust for *_, in_rust in claims])
    lines = [f"#include <rdma/{header}.h>" for header in HEADERS]
    for (in_c, relation, _), value in zip(claims, values, strict=True):
        lines.append(
            f'_Static_assert((uint64_t)({in_c}) {relation} {value}u, "{in_c}");'
        )
    for major, include in (
        (1, Path("/usr/include")),
        (2, install.libfabric_source() / "include"),
    ):
        program = "\n".join(
            [*lines, f'_Static_assert(FI_MAJOR_VERSION == {major}, "the version");']
        )
        compiler = ["cc", "-fsyntax-only", "-w", f"-I{include}", "-xc", "-"]
        if (
            subprocess.run(compiler, input=program, text=True, check=False).returncode
            == 0
            and claims
        ):
            results.passed += len(claims)
        else:
            results.fail(
                f"the declarations differ from the headers of libfabric {major}"
            )
