"""`tflgpu devices`"""

import typer


def devices() -> None:
    """List the OpenCL devices, and try a small kernel on each."""
    from tflgpu_core.runtime._devices import choose_device, list_devices, probe

    works = False
    for device in list_devices():
        fault = probe(device)
        works |= fault is None
        typer.echo(f"{device.index}: {device.name}: {'works' if fault is None else f'fails: {fault}'}")
        typer.echo(
            f"   {device.kind}, {device.compute_units} compute units, {device.platform} {device.driver}"
        )
    if not works:
        choose_device(None)  # Its error says what to install.
