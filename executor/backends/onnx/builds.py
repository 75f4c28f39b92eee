"""ONNX Runtime's builds all install the same folder, so pip lets them overwrite each other."""

_SUFFIXES = ("", "-gpu", "-migraphx", "-openvino", "-rocm", "-training")


def clash(*, is_broken: bool = False) -> str:
    """Text for an error that names the clash and its fix; empty if there seems to be none."""
    from importlib.metadata import distributions

    names = (f"onnxruntime{suffix}" for suffix in _SUFFIXES)
    builds = [name for name in names if list(distributions(name=name))]
    if len(builds) > 1:
        cause = f"{' and '.join(builds)} are installed together, and overwrite each other's files"
    elif builds and is_broken:
        cause = f"if another build was uninstalled, it took the files of {builds[0]} with it"
    else:
        return ""
    return f"; {cause}: run `pip uninstall {' '.join(builds)}`, then `pip install {builds[-1]}`"
