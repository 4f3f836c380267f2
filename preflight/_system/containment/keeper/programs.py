"""Tell the command lines that would change something elsewhere from those that only read."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

READING_METHODS = ("GET", "HEAD", "OPTIONS", "CONNECT", "PROPFIND")
# Services that send a message, or note a heartbeat, on a plain GET.
SENDS_BY_GET = re.compile(r"/bot\d+:[^/]+/send|hc-ping\.com/|/trigger/[^/]+/with/key/|\.send(\?|$)|pushplus\.plus/send")

Judge = Callable[[Sequence[str]], bool]  # takes the arguments, and says whether they would change something

_REMOTE = re.compile(
    r"[a-z0-9]+://(?:[^/@]*@)?(?P<url>[^/:]+)(?::(?P<port>\d+))?.*|(?:[^/@:\s]*@)?(?P<host>[\w.-]+):(?!\s).*"
)
# In a cluster such as -sST, only letters that take no value can come before the one that counts.
_CURL_SENDS = re.compile(r"-[sSLkfviIgN#]*[TdF].*|--(upload-file|data.*|form.*|json)", re.S)
_WGET_SENDS = re.compile(r"--(post|body)-(data|file)(=.*)?", re.S)
_METHOD = re.compile(r"(?:^| )(?:-[sSLkfviIgN#]*X ?|--request |--method[= ])([A-Za-z]+)")
_COPYING = {"cp", "copy", "copyto", "sync", "rsync"}
_READING_VERB = re.compile(
    r"(get|list|describe|head|download|print)(-.*)?|ls[a-z]*|cat|du|stat|size|show|info|status|top|logs|ps|inspect"
    r"|ping|version|help|--version|--help|pull|restore"
)
_CHANGING_VERB = re.compile(r"mv|move(to)?|rm|rb|mb|run|exec|apply|(put|delete|create|upload|update|set)(-.*)?")
_SETS_THE_GPU = re.compile(r"-(r|e|p|c|pl|pm|ac|rac|lgc|rgc|lmc|rmc|mig)|mig|--(gpu-reset|power-limit|persist|lock).*")
_MADE_UP_JOB = "1"


def changes_something(program: str, arguments: Sequence[str]) -> bool:
    return program in JUDGES and JUDGES[program](arguments)


def remote_in(arguments: Sequence[str]) -> tuple[str, int | None] | None:
    """Return the last host that the arguments name, with its port if that is given."""
    for found in filter(None, map(_REMOTE.fullmatch, reversed(arguments))):
        return found["url"] or found["host"], int(found["port"]) if found["port"] else None
    return None


def usual_output(program: str, arguments: Sequence[str]) -> str | None:
    """Return what a program prints when it has submitted a job, or None if what it prints cannot be told."""
    if program == "sbatch":
        return f"{_MADE_UP_JOB}\n" if "--parsable" in arguments else f"Submitted batch job {_MADE_UP_JOB}\n"
    known = {"qsub": f"{_MADE_UP_JOB}\n", "bsub": f"Job <{_MADE_UP_JOB}> is submitted to default queue <normal>.\n"}
    return known.get(program, "" if program in _SILENT else None)


def _names_a_changing_request(arguments: Sequence[str]) -> bool:
    methods = _METHOD.findall(" ".join(arguments))
    return any(method.upper() not in READING_METHODS for method in methods) or any(map(SENDS_BY_GET.search, arguments))


def _curl(arguments: Sequence[str]) -> bool:
    as_query = "-G" in arguments or "--get" in arguments
    return _names_a_changing_request(arguments) or (not as_query and any(map(_CURL_SENDS.fullmatch, arguments)))


def _wget(arguments: Sequence[str]) -> bool:
    return _names_a_changing_request(arguments) or any(map(_WGET_SENDS.fullmatch, arguments))


def _copies_to_a_remote(arguments: Sequence[str]) -> bool:
    """Return whether a remote place comes after a source. Options may follow it, and so it need not be last."""
    operands = [word for word in arguments if not word.startswith("-")]
    if "--remove-source-files" in arguments and any(map(_REMOTE.fullmatch, operands)):
        return True
    if not any(map(_REMOTE.fullmatch, operands[1:])):
        return False
    last = max(index for index, word in enumerate(arguments) if _REMOTE.fullmatch(word))
    is_a_download = last + 1 < len(arguments) and not arguments[last + 1].startswith("-")
    return not is_a_download


def _by_its_verb(arguments: Sequence[str]) -> bool:
    """Only a command whose first known verb reads is let through."""
    for index, word in enumerate(arguments):
        if word in _COPYING:
            return _copies_to_a_remote(arguments[index + 1 :])
        if _READING_VERB.fullmatch(word) or _CHANGING_VERB.fullmatch(word):
            return not _READING_VERB.fullmatch(word)
    return True


def git_words(arguments: Sequence[str]) -> list[str]:
    """Return git's subcommand and operands."""
    values = {index + 1 for index, word in enumerate(arguments) if word in ("-C", "-c")}
    return [word for index, word in enumerate(arguments) if index not in values and not word.startswith("-")]


def _git(arguments: Sequence[str]) -> bool:
    words = git_words(arguments)
    return words[:1] in (["push"], ["send-email"]) or words[:2] in (["lfs", "push"], ["subtree", "push"])


_SILENT = (
    *("scancel", "scontrol", "qdel", "qalter", "bkill", "condor_rm", "mail", "mailx", "sendmail", "mutt", "msmtp"),
    *("shutdown", "reboot", "poweroff", "halt", "notify-send"),
)
# The job's machine may have these though this one does not, so they get a stand-in in any case.
OF_THE_CLUSTER = ("sbatch", "qsub", "bsub", "condor_submit", "kubectl", *_SILENT)

JUDGES: dict[str, Judge] = {
    **dict.fromkeys((*OF_THE_CLUSTER, "srun", "salloc", "ssh", "sftp", "sudo", "at", "tmux", "screen"), lambda _: True),
    **dict.fromkeys(("squeue", "sinfo", "sacct", "sstat", "qstat", "bjobs", "aria2c"), lambda _: False),
    **dict.fromkeys(("scp", "rsync"), _copies_to_a_remote),
    **dict.fromkeys(("aws", "gsutil", "gcloud", "az", "azcopy", "rclone", "s3cmd", "s5cmd"), _by_its_verb),
    **dict.fromkeys(("scontrol", "kubectl", "oc", "helm", "systemctl", "runpodctl", "vastai", "wandb"), _by_its_verb),
    **dict.fromkeys(("docker", "podman"), lambda arguments: "pull" in arguments or _by_its_verb(arguments)),
    "nvidia-smi": lambda arguments: any(map(_SETS_THE_GPU.fullmatch, arguments)),
    "curl": _curl,
    "wget": _wget,
    "git": _git,
}
