"""The backend of `torch.distributed`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import output_of, python

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--standalone"]
SETTINGS = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def run(*arguments, **settings):
    ended = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | SETTINGS | settings,
        capture_output=True,
        text=True,
        timeout=110,
        check=False,
    )
    return ended.returncode, ended.stdout, ended.stderr


def test_torchs_programs_run_under_torchrun():
    cases = HERE / "torch_cases.py"
    status, output, errors = run(*TORCHRUN, "--nproc-per-node=4", cases)
    assert status == 0, errors
    expected = re.findall(r"^def (case_\w+)", cases.read_text(), re.MULTILINE)
    assert re.findall(r"(\w+) passed", output) == expected


def test_the_example_has_gloos_losses():
    def losses(backend):
        program = [EXAMPLES / "train.py", backend, "--steps=12"]
        status, output, errors = run(*TORCHRUN, "--nproc-per-node=2", *program)
        # Gloo's threads sometimes abort the process as it exits, after the last loss.
        assert status == 0 or backend == "gloo", errors
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    ours = losses("lanewire")
    assert ours == pytest.approx(losses("gloo"), abs=2e-4)
    ddp, fsdp = ours[: len(ours) // 2], ours[len(ours) // 2 :]
    assert ddp == pytest.approx(fsdp, abs=2e-4) and ddp[-1] < 0.9 * ddp[0]


def test_a_killed_rank_comes_out_of_backward_and_the_others_finish():
    launcher = ["-m", "lanewire", "run", "--keep-going", "-n", "3", sys.executable]
    _, output, errors = run(*launcher, EXAMPLES / "survive.py")
    assert re.search(r"backward failed in step 10: .*rank 1\b", output), errors
    assert "2 ranks finished with the same weights" in output, errors


def test_torchs_own_suite_passes():
    status, output, errors = run(HERE / "torch_suite.py", "lanewire")
    outcomes = list(json.loads(output).values())
    assert status == 0 and "failed" not in outcomes, errors
    assert outcomes.count("passed") >= 86


def test_tensors_need_no_numpy():
    program = """
        import warnings
        warnings.simplefilter("ignore")
        sys.modules["numpy"] = None
        import lanewire.torch, torch, torch.distributed as dist

        dist.init_process_group("lanewire", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(3))
        dist.destroy_process_group()
        with lanewire.Job.from_env() as job:
            job.send(0, 1, torch.arange(3, dtype=torch.bfloat16))
            job.recv(1, heard := torch.zeros(3, dtype=torch.bfloat16))
            print(heard.resize_(1000)[:3].tolist())
    """
    with python(program) as process:
        assert output_of(process) == "[0.0, 1.0, 2.0]\n"


def test_an_exit_waits_for_the_callbacks_of_futures():
    program = """
import time, lanewire.torch, torch, torch.distributed as dist
dist.init_process_group("lanewire", init_method="lanewire://")
dist.barrier()
time.sleep(0.05 * dist.get_rank())
dist.all_reduce(torch.ones(100_000), async_op=True).get_future().then(lambda _: time.sleep(0.3))
"""
    status, _, errors = run(
        "-m", "lanewire", "run", "-n", "2", sys.executable, "-c", program
    )
    assert status == 0, errors
