"""`/v1/contexts`: making, listing and deleting named contexts."""

import anyio
from fastapi import APIRouter, Depends, Response

from .exchange import Exchange, Service, from_json, json_response
from .fields import NewContext
from .openapi import Bodies
from .planning import RequestPlanner
from .tickets import Plan


class Creation(Exchange):
    async def answer(self, body: bytearray) -> Response:
        def planned() -> tuple[NewContext, list[Plan]]:
            request = NewContext.parse(from_json(body))
            return request, [self.planner.creation(request)]

        request, plans = await anyio.to_thread.run_sync(planned, limiter=self.service.tokenizing)
        self.submit(plans, streamed=False)
        await self.next_piece()
        context = self.tickets[0].context
        assert context is not None
        listed = await anyio.to_thread.run_sync(self.planner.named.add, request.name, context)
        return json_response(listed.card() | {"compression": context.compression})


def add_routes(router: APIRouter, service: Service, bodies: Bodies) -> None:
    authorized = Depends(service.authorize)

    @router.post("/v1/contexts", openapi_extra=bodies.of(NewContext))
    async def create_context(planner: RequestPlanner = authorized) -> Response:
        return Creation(service, planner)

    @router.get("/v1/contexts")
    def list_contexts(planner: RequestPlanner = authorized) -> Response:
        return json_response({"object": "list", "data": [listed.card() for listed in planner.named.all()]})

    @router.get("/v1/contexts/{name}")
    def get_context(name: str, planner: RequestPlanner = authorized) -> Response:
        return json_response(planner.named.find(name).card())

    @router.delete("/v1/contexts/{name}")
    def delete_context(name: str, planner: RequestPlanner = authorized) -> Response:
        planner.named.delete(name)
        return json_response({"id": name, "object": "context", "deleted": True})
