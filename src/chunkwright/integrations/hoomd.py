"""A writer for HOOMD-blue that takes the place of `hoomd.write.HDF5Log`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from chunkwright.errors import (
    ClosedError,
    DataError,
    MissingDependencyError,
    MissingFileError,
    OptionError,
    WrongTypeError,
)
from chunkwright.formats.log_layout import HOOMD_GROUP
from chunkwright.logs.log import Log, absolute_location, log_with
from chunkwright.logs.settings import LogSettings

try:
    from hoomd.custom import Action
    from hoomd.logging import Logger, LoggerCategories
    from hoomd.trigger import After, And, Before, Not, On, Or, Periodic
    from hoomd.write import CustomWriter
except ImportError as error:
    raise MissingDependencyError(
        f"HDF5Log needs HOOMD-blue ({error}). Install the package hoomd from conda-forge."
    ) from error

__all__ = ["HDF5Log"]

_MODES = {"a": "a", "r+": "a", "w": "w", "x": "x", "w-": "x"}
_REFUSED = ("string", "strings", "object")
_NEAR_STEPS = 16


class _UnfitFrameError(DataError, RuntimeError):
    """HOOMD's own writer raises RuntimeError when the logged quantities change."""


class _Logging(Action):  # type: ignore[misc]
    """The action behind HDF5Log. It has a log open while it is attached."""

    flags = (
        Action.Flags.ROTATIONAL_KINETIC_ENERGY,
        Action.Flags.PRESSURE_TENSOR,
        Action.Flags.EXTERNAL_FIELD_VIRIAL,
    )

    def __init__(self, given: tuple[Any, Any, str], settings: LogSettings) -> None:
        self._given = given
        self._settings = settings
        self._log: Log | None = None
        self._trigger: Any = None
        self._previous_step: int | None = None

    def expect(self, trigger: Any) -> None:
        """Note the trigger, so that the last frame before a pause can be committed.

        A run keeps the interpreter's lock, and so stops the log's timer, until it calls Python. A
        trigger written in Python is called at each step. With any other we must look ahead.
        """
        timed = self._settings.commit_seconds is not None
        self._trigger = trigger if timed and _is_built_in(trigger) else None
        self._previous_step = None

    def attach(self, simulation: Any) -> None:
        filename, _, mode = self._given
        communicator = simulation.device.communicator
        if communicator is not None and communicator.rank != 0:
            return
        location = absolute_location(filename)
        if mode == "r+" and not os.path.exists(location):
            raise MissingFileError(f"there is no {location!r}. Check the path, or use mode 'a'.")
        self._log = log_with(replace(self._settings, location=location))
        # Only the first attachment may erase, or insist on a new file.
        self._settings = replace(self._settings, mode="a")

    def detach(self) -> None:
        log, self._log = self._log, None
        if log is not None:
            log.close()

    def act(self, timestep: int) -> None:
        logged = self._given[1].log()  # Every rank takes part in gathering the values.
        if self._log is None or not (logged or len(self._log)):
            return
        try:
            self._log.append(_values(logged))
        except DataError as error:
            raise _UnfitFrameError(f"at timestep {timestep}, {error}") from None
        if self._trigger is not None and self._pause_follows(timestep):
            self._log.commit()
        self._previous_step = timestep

    def _pause_follows(self, timestep: int) -> bool:
        if self._previous_step is None:
            return True
        fires, stride = self._trigger.compute, timestep - self._previous_step
        if stride > 0 and fires(timestep + stride):
            return False
        return not any(fires(timestep + ahead) for ahead in range(1, _NEAR_STEPS))

    def flush(self) -> None:
        if self._log is not None:
            self._log.commit()

    def truncate(self, frames: int) -> None:
        if self._log is not None:
            self._log.truncate(frames)

    @property
    def frames(self) -> int | None:
        return None if self._log is None else len(self._log)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_log": None, "_trigger": None}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Logging) and self._given == other._given

    __hash__ = object.__hash__


class HDF5Log(CustomWriter):  # type: ignore[misc]
    """Write what `logger` logs to /hoomd-data in an HDF5 file, in HOOMD's own layout.

    Frames are committed about each second, and by `flush`. Other programs can read the file
    meanwhile, and after a kill.

    Args:
        trigger: When to write a frame.
        logger: Its categories must lie within `HDF5Log.accepted_categories`.
        mode: "a", "r+", "w", "x" or "w-", as in h5py. It applies to the first attachment; later
            ones carry on.
        commit_seconds: As for `chunkwright.Log`, and so are `commit_frames` and `durable`.
    """

    accepted_categories = ~LoggerCategories.any(_REFUSED)
    flags = _Logging.flags

    def __init__(
        self,
        trigger: Any,
        filename: str | os.PathLike[str],
        logger: Any,
        mode: str = "a",
        *,
        commit_seconds: float | None = 1.0,
        commit_frames: int | None = None,
        durable: bool = True,
    ) -> None:
        if not isinstance(logger, Logger):
            raise WrongTypeError(f"a hoomd.logging.Logger is needed, not {logger!r:.60}")
        if refused := [name for name in _REFUSED if LoggerCategories[name] & logger.categories]:
            raise OptionError(
                f"the logger allows the categories {', '.join(refused)}, which HDF5Log does not "
                "take. Make it with Logger(categories=HDF5Log.accepted_categories)."
            )
        if mode not in _MODES:
            raise OptionError(f"there is no mode {mode!r}. Choose one of {', '.join(_MODES)}.")
        settings = LogSettings(
            absolute_location(filename),
            _MODES[mode],
            HOOMD_GROUP,
            commit_seconds=commit_seconds,
            commit_frames=commit_frames,
            durable=durable,
            hoomd=True,
        )
        super().__init__(trigger, _Logging((filename, logger, mode), settings))

    @property
    def filename(self) -> Any:
        return self._action._given[0]

    @property
    def logger(self) -> Any:
        return self._action._given[1]

    @property
    def mode(self) -> Any:
        return self._action._given[2]

    def flush(self) -> None:
        """Commit every frame so far."""
        self._action.flush()

    @property
    def frames(self) -> int | None:
        """How many frames the log has, to note with a checkpoint. None but on rank 0."""
        self._check_attached()
        frames: int | None = self._action.frames
        return frames

    def truncate(self, frames: int) -> None:
        """Keep only the first `frames` frames, as for a restart from a checkpoint."""
        self._check_attached()
        self._action.truncate(frames)

    def act(self, timestep: int) -> None:
        """Write a frame now, whatever the trigger says."""
        self._check_attached()
        super().act(timestep)

    def _check_attached(self) -> None:
        if not self._attached:
            raise ClosedError(
                f"the writer of {os.fspath(self.filename)!r} is not attached. Add it to a "
                "simulation's writers, and call run(0)."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("filename", "logger", "mode"):
            raise OptionError(f"{name} is read-only. Make a new HDF5Log.")
        super().__setattr__(name, value)
        if name == "trigger" and self._attached:
            self._action.expect(self.trigger)

    @property
    def action(self) -> NoReturn:
        """Like HOOMD's own, this writer keeps its action to itself."""
        raise AttributeError("action")

    def __getattr__(self, name: str) -> Any:
        if name in ("attach", "detach", "expect"):
            raise AttributeError(f"HDF5Log has no attribute {name!r}")
        return super().__getattr__(name)

    def _attach_hook(self) -> None:
        self._action.expect(self.trigger)
        super()._attach_hook()


def _is_built_in(trigger: Any) -> bool:
    """Whether a trigger is made of HOOMD's own, which may be asked about any step."""
    if type(trigger) in (And, Or):
        return all(map(_is_built_in, trigger.triggers))
    if type(trigger) is Not:
        return _is_built_in(trigger.trigger)
    return type(trigger) in (Periodic, Before, On, After)


def _values(logged: Mapping[str, Any]) -> dict[str, Any]:
    """The logged values, without the category that the logger pairs each with."""
    return {key: _values(v) if isinstance(v, dict) else v[0] for key, v in logged.items()}
