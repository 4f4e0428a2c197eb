"""The mapper's compiled `.wk` files. Their format is not published; `docs/formats.md` has what is known of it."""

import struct

from ...errors import ArgumentError
from ...io.files import MIB, PathLike, read_bytes
from ...io.kinds import Kind, expecting
from ...io.ownership import typed_path
from .chip_build import read_chip_build
from .contents import CompiledLayer, CompiledNetwork, CompiledWeights
from .fields import CHIP_HEADER, CutShortError, read_header
from .simulator_build import read_simulator_build

__all__ = ["CompiledLayer", "CompiledNetwork", "CompiledWeights", "read_wk"]

MAX_WK = 1024 * MIB


def read_wk(path: PathLike) -> CompiledNetwork:
    """Read a network that the mapper has compiled, for the chip or for the vendor's simulator."""
    path = typed_path(path)
    with expecting(path, Kind.WK):
        data = read_bytes(path, MAX_WK)
        try:
            if (header := read_header(data)) is None:
                raise ArgumentError(f"{path} is no .wk file of a known mapper. Give the file that nnie_mapper wrote.")
            return (read_chip_build if header.length == CHIP_HEADER else read_simulator_build)(data, header)
        except CutShortError as error:
            raise ArgumentError(f"{path} is cut short, or its header is damaged. Copy it again.") from error
        except NotImplementedError as error:
            raise ArgumentError(
                f"{path} is {error}, and the layout of that is unknown. Build it with [is_simulation] 0."
            ) from error
        except (ValueError, struct.error) as error:
            raise ArgumentError(f"{path} is damaged, or from an unknown mapper: {error}. Copy it again.") from error
