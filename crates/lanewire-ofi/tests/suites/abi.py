"""Compares the libraries' declarations with libfabric's and UCX's headers, as the two compilers see them."""

import re
import subprocess
import tempfile
from pathlib import Path

import install
from sandbox import SuiteResults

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
# C writes these through the libraries' declarations, or steps through arrays of them.
EXACT_SIZES = [
    "iovec",
    "fid",
    "fi_provider",
    "fi_cq_tagged_entry",
    "fi_ioc",
    "fi_rma_iov",
    "fi_rma_ioc",
    "ucp_dt_iov_t",
    "ucp_generic_dt_ops_t",
    "ucp_tag_recv_info_t",
    "ucp_stream_poll_ep_t",
]


def facts(source: Path) -> list[tuple[str, str, str]]:
    """Each fact is a C expression, a comparison operator and a Rust expression."""
    text = "".join(path.read_text() for path in sorted(source.glob("*.rs")))
    found = [(name, "==", name) for name in re.findall(r"pub const (\w+):", text)]
    for kind, body in re.findall(r"pub struct (\w+) \{(.*?)\}", text, re.DOTALL):
        c_type = kind if kind.endswith("_t") else f"struct {kind}"
        found.append(
            (
                f"sizeof({c_type})",
                "==" if kind in EXACT_SIZES else ">=",
                f"size_of::<{kind}>()",
            )
        )
        for member in re.findall(r"pub ([\w#]+):", body):
            in_c = member.removeprefix("r#")
            found.append(
                (
                    f"offsetof({c_type}, {in_c})",
                    "==",
                    f"std::mem::offset_of!({kind}, {member})",
                )
            )
            found.append(
                (
                    f"sizeof((({c_type} *)0)->{in_c})",
                    "==",
                    f"size(|it: &{kind}| &it.{member})",
                )
            )
    return found


def values_in_rust(source: Path, expressions: list[str]) -> list[str]:
    prints = "".join(f'println!("{{}}", {expression});' for expression in expressions)
    program = f"""#![allow(dead_code)] #[path = "{source}/mod.rs"] mod abi; use abi::*;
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


def assertions(crate: str) -> list[str]:
    """Lines of C that compile only if the crate's declarations are right."""
    source = install.ROOT / "crates" / crate / "src/abi"
    claims = facts(source)
    values = values_in_rust(source, [in_rust for *_, in_rust in claims])
    return [
        f'_Static_assert((uint64_t)({in_c}) {relation} {value}ull, "{in_c}");'
        for (in_c, relation, _), value in zip(claims, values, strict=True)
    ]


def compare(
    results: SuiteResults, include: Path, headers: list[str], lines: list[str]
) -> None:
    program = "\n".join([*(f"#include <{header}.h>" for header in headers), *lines])
    compiler = ["cc", "-fsyntax-only", "-w", f"-I{include}", "-xc", "-"]
    compiled = subprocess.run(compiler, input=program, text=True, check=False)
    if compiled.returncode == 0 and len(lines) > 1:
        results.passed += len(lines)
    else:
        results.fail(f"the declarations differ from the headers in {include}")


def check_provider(results: SuiteResults) -> None:
    install.debian("libfabric-dev")
    lines, headers = assertions("lanewire-ofi"), [f"rdma/{name}" for name in HEADERS]
    for major, include in (
        (1, Path("/usr/include")),
        (2, install.libfabric_source() / "include"),
    ):
        version = f'_Static_assert(FI_MAJOR_VERSION == {major}, "the version");'
        compare(results, include, headers, [*lines, version])


def exports(library: Path) -> set[str]:
    symbols = subprocess.check_output(
        ["nm", "--dynamic", "--defined-only", library], text=True
    )
    return set(re.findall(r" T (ucp_\w+)", symbols))


def check_ucp(results: SuiteResults) -> None:
    """A missing function would stop some programs as they start."""
    ucx = install.open_mpi_5()
    compare(results, ucx / "include", ["ucp/api/ucp"], assertions("lanewire-ucp"))
    headers = "".join(
        path.read_text() for path in (ucx / "include/ucp/api").rglob("*.h")
    )
    public = exports(ucx / "lib/libucp.so.0") & set(re.findall(r"\w+", headers))
    missing = public - exports(install.lanewire() / "liblanewire_ucp.so")
    if missing or not public:
        results.fail(f"these are not exported: {sorted(missing)}")


def check(results: SuiteResults, _is_slice: bool) -> None:
    (check_ucp if results.route == "ucp" else check_provider)(results)
