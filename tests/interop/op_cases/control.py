from harness.differential import Case, cases, covered_by

covered_by(
    "test_control_flow.py",
    "Switch",
    "RefSwitch",
    "_SwitchN",
    "Merge",
    "RefMerge",
    "ControlTrigger",
    "Enter",
    "RefEnter",
    "Exit",
    "RefExit",
    "NextIteration",
    "RefNextIteration",
)
covered_by("test_worker_service.py", "_Send", "_Recv", "_HostSend", "_HostRecv")
covered_by("test_bad_input.py", "Placeholder", "PlaceholderV2", "_Arg", "_Retval")


@cases("NoOp")
def nothing(op):
    yield Case()


@cases("LoopCond")
def loop_condition(op):
    yield Case(True)
