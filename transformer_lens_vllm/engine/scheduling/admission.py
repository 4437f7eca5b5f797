"""When requests may enter vLLM's scheduler.

A Python hook sees its whole batch at once, so that batch must move in lockstep. The scheduler keeps a batch together
if nothing forces it apart, so it enters only when the step's budget, the request slots and the KV cache have room for
it and for everything else at its largest. While it runs, others enter on the same terms.

vLLM serves requests in order of arrival. So a server's jobs wait here, and no group or owner takes the whole engine.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable

from ...protocol.ops import UNBOUNDED
from ...protocol.spec import JobSpec
from ...vllm_compat.engine.core import Core, Load
from ..job import Job
from .request import Request

# Each new request costs the host some time. In instalments, the device works on one while the host makes the next.
_REQUESTS_AT_ONCE = 256
# The most that one group or owner takes of the slots which the others leave, and of the KV cache.
_SHARE = 3 / 4
# An owner's share counts at most this many new tokens of a request, since a chat names no limit and rarely nears it.
_LIKELY_TOKENS = 1024
# Puts so many more of a job's requests into the scheduler. False if the job has failed, and waits no longer.
_Enter = Callable[[Job, int], bool]


class Admission:
    """Holds the jobs that wait, counts what the running requests hold, and lets in those that fit."""

    def __init__(self, core: Core) -> None:
        # By group, the next to have its turn first. A turn looks only at each group's first job, however many wait.
        self.waiting: dict[int | None, OrderedDict[int, Job]] = {}
        self._core = core
        self._capacity = core.capacity()
        self._block_sizes = core.block_sizes()
        lora = core.config.lora_config
        self._max_loras = lora.max_loras if lora else 0
        self._requests = 0
        self._requests_in_lockstep = 0
        self._kv_blocks = 0
        self._loras: Counter[str] = Counter()
        self._requests_of: Counter[int] = Counter()
        self._kv_blocks_of: Counter[int] = Counter()
        self._requests_of_owner: Counter[str | None] = Counter()
        self._likely_blocks_of_owner: Counter[str | None] = Counter()

    def why_not_alone(self, requests: list[Request]) -> str | None:
        """Why these cannot move in lockstep even in an idle engine."""
        capacity = self._capacity
        load = self._load(requests)
        n_loras = len(_lora_names(requests))
        limits = [
            ("tokens", load.step_tokens, capacity.step_tokens, "max_num_batched_tokens"),
            ("prompts", load.requests, capacity.requests, "max_num_seqs"),
            ("KV-cache blocks", load.kv_blocks, capacity.kv_blocks, "kv_cache_memory_bytes"),
            ("LoRA adapters", n_loras, self._max_loras, "max_loras"),
        ]
        for what, needed, available, setting in limits:
            if needed > available:
                return (
                    f"Python hooks see the whole batch in one step. This batch needs {needed} {what} and the engine "
                    f"has {available}. Raise `{setting}` in from_pretrained, pass fewer prompts, or use `edits`."
                )
        return None

    def add(self, job: Job) -> None:
        self.waiting.setdefault(job.spec.group, OrderedDict())[job.plan.id] = job

    def is_waiting(self, job: Job) -> bool:
        return job.plan.id in self.waiting.get(job.spec.group, ())

    def remove(self, job: Job) -> None:
        if not self.is_waiting(job):
            return
        group = job.spec.group
        del self.waiting[group][job.plan.id]
        if not self.waiting[group]:
            del self.waiting[group]

    def admit(self, enter: _Enter) -> None:
        """Give each group a turn."""
        lockstep_waits = False
        at_their_share = set()
        firsts = [next(iter(jobs.values())) for jobs in self.waiting.values()]
        # However many groups an owner has waiting, one who holds less goes first.
        for first in sorted(firsts, key=lambda job: self._requests_of_owner[job.spec.owner]):
            group = first.spec.group
            owner = first.spec.owner
            if owner in at_their_share:
                continue
            if not self._within_owners_share(owner, [first.requests[first.n_entered]]):
                at_their_share.add(owner)
                continue
            if group is not None and self._is_full():
                return
            # A batch that needs room for all of it at once would never find any beside a large job.
            if lockstep_waits and group in self._requests_of:
                continue
            first_waiting = self._admit_group(group, enter)
            if first_waiting is not None and first_waiting.lockstep:
                lockstep_waits = True

    def enter(self, request: Request, job: Job) -> None:
        self._count(request, job, 1)

    def leave(self, request: Request, job: Job) -> None:
        self._count(request, job, -1)

    def _admit_group(self, group: int | None, enter: _Enter) -> Job | None:
        """Returns the first of its jobs that still waits."""
        while self.waiting.get(group):
            job = next(iter(self.waiting[group].values()))
            count = self._how_many(job)
            if count:
                # The group has had its turn, and goes to the back.
                self.waiting[group] = self.waiting.pop(group)
                if not enter(job, count):
                    continue
            if job.n_entered < len(job.requests):
                return job
            self.remove(job)
        return None

    def _is_full(self) -> bool:
        """Whether no request of any group may enter now."""
        return self._requests >= self._capacity.requests or self._core.backlog() >= 2 * self._capacity.step_tokens

    def _how_many(self, job: Job) -> int:
        """How many more of a job's requests may enter now."""
        if job.lockstep:
            step_tokens = self._core.backlog() + self._load(job.requests).step_tokens
            fits = step_tokens <= self._capacity.step_tokens and self._has_room(job.requests)
            return len(job.requests) if fits else 0
        waiting = job.requests[job.n_entered : job.n_entered + _REQUESTS_AT_ONCE]
        if job.spec.group is not None:
            waiting = self._within_owners_share(job.spec.owner, self._within_share(job.spec, waiting))
        if not waiting:
            return 0
        backlog = self._core.backlog()
        count = 0
        # Two steps' worth keeps the engine full, and lets the first step start before the last request is made.
        while count < len(waiting) and backlog < 2 * self._capacity.step_tokens:
            if self._requests + count >= 2 * self._capacity.requests:
                break
            if self._requests_in_lockstep and not self._has_room(waiting[: count + 1]):
                break
            tiles = job.spec.two_way_tiles.get(job.n_entered + count)
            if tiles and not self._runs_at_once(backlog + tiles[-1].stop, waiting[: count + 1]):
                break
            backlog += len(waiting[count].prompt.tokens)
            count += 1
        return count

    def _within_share(self, spec: JobSpec, waiting: list[Request]) -> list[Request]:
        assert spec.group is not None
        held = self._requests_of[spec.group]
        blocks = self._kv_blocks_of[spec.group]
        most = _SHARE * (self._free_slots(spec.owner) + held)
        for count, request in enumerate(waiting):
            blocks += self._blocks(request)
            if held + count >= most or (held + count and blocks > _SHARE * self._capacity.kv_blocks):
                return waiting[:count]
        return waiting

    def _within_owners_share(self, owner: str | None, waiting: list[Request]) -> list[Request]:
        if owner is None:
            return waiting
        held = self._requests_of_owner[owner]
        blocks = self._likely_blocks_of_owner[owner]
        most_blocks = _SHARE * (self._capacity.kv_blocks - self._likely_blocks_of_owner.total() + blocks)
        free = self._free_slots(owner)
        for count, request in enumerate(waiting):
            blocks += self._blocks(request, _LIKELY_TOKENS)
            if count >= free or (held + count and blocks > most_blocks):
                return waiting[:count]
        return waiting

    def _free_slots(self, owner: str | None) -> float:
        free = self._capacity.requests - self._requests
        if owner is None:
            return free
        held = self._requests_of_owner[owner]
        return _SHARE * (free + held) - held

    def _count(self, request: Request, job: Job, sign: int) -> None:
        spec = job.spec
        group = spec.group
        blocks = sign * self._blocks(request)
        self._requests += sign
        self._requests_in_lockstep += sign * job.lockstep
        self._kv_blocks += blocks
        if group is not None:
            self._requests_of[group] += sign
            self._kv_blocks_of[group] += blocks
            if not self._requests_of[group]:
                del self._requests_of[group], self._kv_blocks_of[group]
        if spec.owner is not None:
            self._requests_of_owner[spec.owner] += sign
            self._likely_blocks_of_owner[spec.owner] += sign * self._blocks(request, _LIKELY_TOKENS)
        if request.lora is not None:
            self._loras[request.lora.lora_name] += sign

    def _runs_at_once(self, n_tokens: int, entering: list[Request]) -> bool:
        """Whether the next step has room for these tokens, and the last of these requests will never be preempted."""
        is_alone = not self._requests and len(entering) == 1
        return is_alone or (n_tokens <= self._capacity.step_tokens and self._has_room(entering))

    def _has_room(self, requests: list[Request]) -> bool:
        load = self._load(requests)
        return (
            self._requests + load.requests <= self._capacity.requests
            and self._kv_blocks + load.kv_blocks <= self._capacity.kv_blocks
            and len(_lora_names(requests) | set(+self._loras)) <= self._max_loras
        )

    def _load(self, requests: list[Request]) -> Load:
        n_tokens = sum(len(request.prompt.tokens) for request in requests)
        return Load(len(requests), n_tokens, sum(map(self._blocks, requests)))

    def _blocks(self, request: Request, most_tokens: int = UNBOUNDED) -> int:
        # The last sampled token never runs.
        n_run = len(request.prompt.tokens) + min(request.max_tokens, most_tokens) - 1
        # Two steps' drafts may lie past it, and then those that a head is making.
        n_run += 3 * self._core.n_drafts
        return sum(-(-n_run // size) for size in self._block_sizes)


def _lora_names(requests: list[Request]) -> set[str]:
    return {request.lora.lora_name for request in requests if request.lora is not None}
