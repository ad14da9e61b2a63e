"""The C is optional: without a compiler the install succeeds on its twins in Python."""

from setuptools import Extension, setup


def extension(package, name, *headers):
    return Extension(
        f"chunkwright.{package}.{name}",
        sources=[f"src/chunkwright/{package}/{name}.c"],
        depends=[f"src/chunkwright/{package}/{header}" for header in headers],
        extra_compile_args=["-O3"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[
        extension("codecs", "_bits"),
        extension("codecs", "_kernel", "_copy.h", "_pieces.h", "_transpose.h"),
        extension("codecs", "_loops", "_pieces.h"),
        extension("codecs", "_round"),
        extension("codecs", "_splice", "_pieces.h"),
        extension("model", "_indexing"),
        extension("system", "_reads"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
