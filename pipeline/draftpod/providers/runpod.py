"""RunPod's API."""

import hmac
import json
from collections.abc import Sequence
from itertools import product
from typing import Any
from urllib.parse import urlencode

from pydantic import BaseModel, ValidationError

from draftpod.errors import UserError
from draftpod.machine.catalog import CARDS, card_name, has_nvswitch, matches_card
from draftpod.providers.http import MAX_PAGES, Api, ProviderError
from draftpod.providers.registry import RegistryLogin
from draftpod.providers.types import CUDA_FLOOR, HOURS_PER_MONTH, ListedPod, Offer, Order, PodId, SshAddress
from draftpod.settings import Settings

MIN_CUDA_VERSION = str(CUDA_FLOOR)
CLOUDS = ("secure", "community")
DEFAULT_GPU_COUNTS = (1, 2, 4, 8)
MAX_GPUS = 10
DISK_PRICE = 0.10  # dollars a GB and month, from the price list. Traffic is free.
# A stop erases the container's disk and keeps the volume, so the spool goes there.
VOLUME_PATH = "/workspace"
MIN_VOLUME_GB = 10


class DataCenter(BaseModel):
    id: str
    availability: str


class GpuType(BaseModel):
    """An entry of RunPod's catalog."""

    id: str
    memory: int
    secure: bool
    community: bool
    price: dict[str, float | None]
    maxCount: dict[str, int | None]
    availability: str = "NONE"
    dataCenters: list[DataCenter] = []

    def offer(self, cloud: str, count: int, disk: int, has_region: bool) -> Offer | None:
        """Return the offer of `count` such cards, if they are in stock."""
        card = CARDS.get(card_name(self.id) or "")  # RunPod gives no capability, so an unknown card cannot be planned
        price = self.price.get(cloud)
        in_stock = getattr(self, cloud) and self.availability != "NONE" and count <= (self.maxCount.get(cloud) or 0)
        if not (card and price and in_stock) or matches_card(self.id, "MIG"):
            return None
        stocked = tuple(center.id for center in self.dataCenters if center.availability != "NONE")
        return Offer(
            provider="runpod",
            id=self.id,
            place=cloud.upper(),
            gpu=self.id,
            gpus=count,
            gpu_mebibytes=min(card.mebibytes, self.memory * 1024),
            capability=card.capability,
            nvlink=has_nvswitch(self.id) and count > 1,
            price=price * count + DISK_PRICE * disk / HOURS_PER_MONTH,
            datacenter=cloud == "secure",
            datacenter_ids=stocked if has_region else (),
        )


class Catalog(BaseModel):
    gpus: list[GpuType]


class CreatedPod(BaseModel):
    id: PodId


class Pod(CreatedPod):
    name: str
    status: str
    cost: float | None = None
    dataCenterId: str | None = None
    ssh: Any = None  # whatever is in it must not spoil the list

    def listed(self) -> ListedPod:
        return ListedPod(
            id=self.id,
            label=self.name,
            is_halted=self.status in ("EXITED", "ERROR"),
            price=self.cost or 0,
            datacenter_id=self.dataCenterId,
            ssh=self._ssh_address(),
        )

    def _ssh_address(self) -> SshAddress | None:
        try:
            return SshAddress.model_validate(self.ssh["direct"])
        except (LookupError, TypeError, ValidationError):
            return None


class StoredLogin(BaseModel):
    id: str
    name: str


class StoredLogins(BaseModel):
    registries: list[StoredLogin]


class Pagination(BaseModel):
    hasNextPage: bool = False
    nextCursor: str | None = None


class PodPage(BaseModel):
    pods: list[Pod]
    pagination: Pagination = Pagination()


class RunPod:
    """A RunPod account."""

    def __init__(self, url: str, key: str) -> None:
        self._rest = Api("RunPod", url, key)
        self._graphql = Api("RunPod", url.rstrip("/").removesuffix("/v2"), key)

    def offers(self, settings: Settings, disk: int) -> list[Offer]:
        """Search both clouds, once for each GPU count."""
        offers: list[Offer] = []
        for cloud, count in product(CLOUDS, _gpu_counts(settings)):
            query = {
                "include": "AVAILABILITY",
                "product": "POD",
                "cloud": cloud.upper(),
                "minCudaVersion": MIN_CUDA_VERSION,
                "count": count,
            }
            if settings.region:
                query["countryCodes"] = ",".join(settings.region)
            catalog = self._rest.read(Catalog, "GET", f"/catalog/gpus?{urlencode(query)}")
            found = (gpu_type.offer(cloud, count, disk, bool(settings.region)) for gpu_type in catalog.gpus)
            offers += filter(None, found)
        return offers

    def prepare_login(self, login: RegistryLogin) -> str:
        """Store the login in the account, unless it is there, and return the id by which an order names it."""
        # RunPod never shows a stored login again, so its name has to tell it from others. Keyed, it betrays nothing.
        digest = hmac.new(self._rest.key.encode(), f"{login.username}:{login.password}".encode(), "sha256")
        name = f"draftpod-{digest.hexdigest()[:16]}"
        try:
            for stored in self._rest.read(StoredLogins, "GET", "/registries").registries:
                if stored.name == name:
                    return stored.id
            body = {"name": name, "username": login.username, "password": login.password}
            return self._rest.parse(StoredLogin, self._rest.call("POST", "/registries", body)).id
        except ProviderError as error:
            if error.is_refusal and error.status != 429:
                raise UserError(f"RunPod would not store the registry's login. {error}") from None
            raise

    def create(self, offer: Offer, order: Order) -> str:
        """Rent the offer, and return the pod's id. A repeated call would rent a second pod."""
        body = {
            "name": order.label,
            "image": order.image,
            "disk": order.disk,
            "mounts": volume_mounts(order.volume),
            "env": order.variables,
            "cloud": offer.place,
            "gpu": {"id": offer.id, "count": offer.gpus, "minCudaVersion": MIN_CUDA_VERSION},
            "ports": ["22/tcp"],
            "startSsh": True,
        }
        if offer.datacenter_ids:
            body["dataCenterIds"] = list(offer.datacenter_ids)
        if order.registry_login:
            body["registry"] = order.registry_login
        return self._rest.parse(CreatedPod, self._rest.call("POST", "/pods", body)).id

    def pods(self) -> list[ListedPod]:
        """List all of the account's pods. A partial list is an error."""
        pods = []
        query = ""
        for _ in range(MAX_PAGES):
            page = self._rest.read(PodPage, "GET", f"/pods{query}")
            pods += [pod.listed() for pod in page.pods if pod.status != "TERMINATED"]
            if not page.pagination.nextCursor:
                break
            query = "?" + urlencode({"cursor": page.pagination.nextCursor})
        if page.pagination.nextCursor or page.pagination.hasNextPage:
            raise self._rest.malformed_reply("only a part of the account's pods")
        return pods

    def price_of(self, pod: str) -> float | None:
        """Return the pod's dollars an hour."""
        return self._rest.parse(Pod, self._rest.call("GET", f"/pods/{pod}")).cost

    def delete(self, pod: str) -> None:
        """Delete the pod, or its whole cluster if it is in one."""
        try:
            self._rest.call("DELETE", f"/pods/{pod}")
        except ProviderError as error:
            if error.status == 409 and (cluster := self.cluster_of(pod)):
                self._rest.call("DELETE", f"/clusters/{cluster}")
            else:
                self._mutate(f"podTerminate(input: {{podId: {json.dumps(pod)}}})", after=error)

    def stop(self, pod: str) -> None:
        try:
            self._rest.call("POST", f"/pods/{pod}/action", {"action": "stop"})
        except ProviderError as error:
            self._mutate(f"podStop(input: {{podId: {json.dumps(pod)}}}) {{ id }}", after=error)

    def start(self, pod: str) -> None:
        self._rest.call("POST", f"/pods/{pod}/action", {"action": "start"})

    def check_release_rights(self, pod: str) -> None:
        """Raise a denial unless the key may act on this running pod.

        There is no dry run, but starting a pod that runs changes nothing: a key with the right gets a 409.
        """
        try:
            self.start(pod)
        except ProviderError as error:
            if error.status in (400, 409) or (error.is_denial and self._is_seen_by_graphql(pod)):
                return
            raise

    def cluster_of(self, pod: str) -> str | None:
        return (self._rest.call("GET", f"/pods/{pod}").get("cluster") or {}).get("id")

    def check_cluster_access(self, pod: str) -> None:
        """Raise unless the key may read the pod's cluster. With no dry run, that stands for the right to delete it."""
        if cluster := self.cluster_of(pod):
            self._rest.call("GET", f"/clusters/{cluster}")

    def create_template(self, template: dict[str, Any], login: RegistryLogin | None) -> str:
        if login:
            template = template | {"registry": self.prepare_login(login)}
        return str(self._rest.call("POST", "/templates", template).get("id"))

    def _is_seen_by_graphql(self, pod: str) -> bool:
        query = f"query {{ pod(input: {{podId: {json.dumps(pod)}}}) {{ id }} }}"
        try:
            reply = self._graphql.call("POST", "/graphql", {"query": query})
        except ProviderError:
            return False
        return reply.get("data") == {"pod": {"id": pod}}

    def _mutate(self, mutation: str, after: ProviderError) -> None:
        """Retry a failed call over GraphQL, which accepts some pods' own keys that REST refuses."""
        try:
            self._graphql.call("POST", "/graphql", {"query": f"mutation {{ {mutation} }}"})
        except ProviderError as error:
            wait = max(after.retry_after, error.retry_after)
            raise ProviderError(f"{after}; then {error}", after.status, wait) from None


def volume_mounts(gigabytes: int) -> dict[str, Any]:
    """Describe a volume of at least this size, for an order or a template."""
    return {"persistent": {"size": max(gigabytes, MIN_VOLUME_GB), "path": VOLUME_PATH}}


def _gpu_counts(settings: Settings) -> Sequence[int]:
    if not settings.gpu_count:
        return DEFAULT_GPU_COUNTS
    min_gpus, max_gpus = settings.gpu_count
    return [count for count in range(1, MAX_GPUS + 1) if min_gpus <= count <= max_gpus]
