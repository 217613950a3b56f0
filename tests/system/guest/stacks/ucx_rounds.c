/* Tagged messages between two workers of UCX, which chooses the protocol itself. */
#include <ucp/api/ucp.h>

#include "rounds.h"

static ucp_worker_h sender, receiver;
static ucp_ep_h endpoint;
static char *arrived;

static void finish(ucs_status_ptr_t request)
{
    REQUIRE(!UCS_PTR_IS_ERR(request));
    if (!request)
        return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        if (ucp_worker_progress(sender) + ucp_worker_progress(receiver) == 0)
            usleep(100);
    REQUIRE(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
}

static bool send_buffer(char *buffer, char value)
{
    ucp_request_param_t plain = {0};
    memset(arrived, 0, BYTES);
    ucs_status_ptr_t receive = ucp_tag_recv_nbx(receiver, arrived, BYTES, 0, 0, &plain);
    finish(ucp_tag_send_nbx(endpoint, buffer, BYTES, 0, &plain));
    finish(receive);
    return is_filled(arrived, value);
}

int main(void)
{
    ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t plain = {0};
    REQUIRE(ucp_init(&features, NULL, &context) == UCS_OK);
    REQUIRE(ucp_worker_create(context, &plain, &sender) == UCS_OK);
    REQUIRE(ucp_worker_create(context, &plain, &receiver) == UCS_OK);

    ucp_worker_attr_t name = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    REQUIRE(ucp_worker_query(receiver, &name) == UCS_OK);
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = name.address};
    REQUIRE(ucp_ep_create(sender, &peer, &endpoint) == UCS_OK);
    arrived = map(BYTES);
    run_rounds(send_buffer);

    finish(ucp_ep_close_nbx(endpoint, &(ucp_request_param_t){0}));
    ucp_worker_release_address(receiver, name.address);
    ucp_worker_destroy(sender);
    ucp_worker_destroy(receiver);
    ucp_cleanup(context);
    return 0;
}
