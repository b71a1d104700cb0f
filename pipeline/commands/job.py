"""The drivers of submitted jobs, on the head."""

import tempfile
from contextlib import suppress
from pathlib import Path

from pipeline.bulk import ORDER, Bulk, Order
from pipeline.commands.run import doctor, run
from pipeline.display import Display, make_console
from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.lease import Lease
from pipeline.shipment import Shipment
from pipeline.store import Attempt, Store
from pipeline.terminal import stop_on_signals


def _require(folder: Folder, name: str, location: str) -> None:
    if not folder.has(name):
        raise UserError(
            f"the head does not see the store {location} that the client wrote to; use `store: s3://BUCKET/PREFIX`, "
            "and check that AWS_ENDPOINT_URL leads to one server from both"
        )


def answer(key: str, location: str, job_id: str) -> None:
    bulk = Bulk(store := Store(Folder.at(location)), key)
    _require(bulk.folder, ORDER, location)
    order = Order.model_validate_json(bulk.folder.read(ORDER))
    stop_on_signals()
    with Lease(store.leases, job_id) as lease, Display(make_console()) as display:
        lease.hold(key, Attempt(store.root, order.location).fingerprint)
        bulk.answer(order, order.stage.build(), "auto", display)


def job(location: str, job_id: str) -> None:
    store = Store(Folder.at(location))
    _require(store.shipments, job_id, location)
    shipment = Shipment.model_validate_json(store.shipments.read(job_id))
    request = shipment.request
    with tempfile.TemporaryDirectory() as state:
        spec = shipment.spec(store.root, Path(state))
        try:
            if request.doctor:
                doctor(spec, request.targets, "auto", job_id)
            else:
                run(spec, request.targets, request.force, request.only, "auto", job_id)
        finally:
            with suppress(OSError):
                store.shipments.delete(job_id)
