"""Two NIXL agents write and read each other's memory, and notify."""

import time

import numpy
from nixl_cu12._api import nixl_agent, nixl_agent_config

LENGTH = 4 << 20


def described(agent, array):
    agent.register_memory([(array.ctypes.data, LENGTH, 0, "")], "DRAM")
    return agent.get_xfer_descs([(array.ctypes.data, LENGTH, 0)], "DRAM")


def main():
    initiator, target = (nixl_agent(name, nixl_agent_config()) for name in "ab")
    near, far = (numpy.zeros(LENGTH, "uint8") for _ in "ab")
    local, remote = described(initiator, near), described(target, far)
    name = initiator.add_remote_agent(target.get_agent_metadata())
    for operation, source in [("WRITE", near), ("READ", far)]:
        source[:] = numpy.random.default_rng(len(operation)).integers(256, size=LENGTH)
        assert (near != far).any()
        notice = operation.encode()
        transfer = initiator.initialize_xfer(operation, local, remote, name, notice)
        initiator.transfer(transfer)
        while (state := initiator.check_xfer_state(transfer)) == "PROC":
            time.sleep(0.001)
        assert state == "DONE"
        while not target.check_remote_xfer_done("a", notice):
            time.sleep(0.001)
        assert (near == far).all()
        initiator.release_xfer_handle(transfer)
    print("arrived")


main()
