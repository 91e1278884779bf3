/* A stand-in for libibumad, for the adapters that ibsim cannot simulate. Its subnet is two adapters on one cable:
 * node1 with LID 1, which runs the manager, and node2 with LID 2, which is this host.
 *
 * -DPLANES: subnet management goes through port 3 of the device smi0, and all else through mlx5_0.
 * -DGLOBAL: like the kernel for such a port, it refuses general packets without a global route.
 * -DNO_COUNTERS: the class for counters cannot be registered. */
#include <endian.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct port {
    char device[20];
    int number;
    unsigned lid, lmc, manager_lid, manager_level, state, physical_state, rate, capabilities;
    uint64_t prefix, guid;
    unsigned key_count;
    uint16_t *keys;
    char link_layer[20];
};
struct address {
    uint32_t queue_pair, queue_key;
    uint16_t lid;
    uint8_t level, path_bits, is_global, gid_index, hop_limit, traffic_class, gid[16];
    uint32_t flow_label;
    uint16_t key_slot;
    uint8_t reserved[6];
};
struct message {
    uint32_t agent, status, timeout, retries, length;
    struct address address;
    uint8_t packet[256];
};
struct pair {
    char management_device[20];
    uint32_t management_port;
    char general_device[20];
    uint32_t general_port;
};

enum { GENERAL, MANAGEMENT, QUEUE = 64 };
static const uint64_t PREFIX = 0xfec0000000000007;
static struct message queues[2][QUEUE];
static int queued[2];

#ifdef PLANES
static const int ROUTING = MANAGEMENT;
int umad_get_smi_gsi_pair_by_ca_name(const char *device, uint8_t port, struct pair *pair, unsigned needs_management) {
    *pair = (struct pair){"smi0", 3, "mlx5_0", 1};
    return 0;
}
#else
static const int ROUTING = GENERAL;
#endif

int umad_init(void) { return 0; }
int umad_release_port(struct port *port) { return 0; }
int umad_close_port(int handle) { return 0; }
void *umad_get_mad(struct message *message) { return message->packet; }
int umad_status(struct message *message) { return message->status; }
int umad_set_pkey(struct message *message, int slot) { return message->address.key_slot = slot, 0; }

int umad_open_port(const char *device, int number) {
    if (ROUTING == MANAGEMENT && !strcmp(device, "smi0") && number == 3) return MANAGEMENT;
    return !strcmp(device, "mlx5_0") && number == 1 ? GENERAL : -ENODEV;
}

int umad_get_port(const char *device, int number, struct port *port) {
    static uint16_t keys[] = {0x8010, 0xffff};
    device = device ? device : "mlx5_0";
    int is_general = !strcmp(device, "mlx5_0");
    *port = (struct port){.number = number ? number : is_general ? 1 : 3, .link_layer = "InfiniBand"};
    strncpy(port->device, device, 19);
    if (is_general) {
        port->lid = 2, port->manager_lid = 1, port->prefix = htobe64(PREFIX);
        port->keys = keys, port->key_count = 2;
    }
    return umad_open_port(device, port->number) < 0 ? -ENODEV : 0;
}

int umad_register(int handle, int class, int version, uint8_t multipacket, long *methods) {
#ifdef NO_COUNTERS
    if (class == 4) return -EPERM;
#endif
    return handle == (class == 0x81 ? ROUTING : GENERAL) ? class : -EPERM;
}

int umad_set_addr(struct message *message, int lid, int queue_pair, int level, int key) {
    message->address.lid = lid, message->address.queue_pair = queue_pair;
    return 0;
}

int umad_set_grh(struct message *message, struct address *route) {
    message->address.is_global = 1;
    memcpy(message->address.gid, route->gid, 16);
    return 0;
}

static void node_info(uint8_t *data, int lid) { data[2] = data[3] = data[36] = 1, data[19] = data[27] = lid, data[29] = 2; }

static void answer(uint8_t *packet, int lid) {
    uint8_t *data = packet + 64, *record = packet + 56;
    int node = 2 - packet[7];
    switch (packet[1] << 8 | packet[17]) {
    case 0x8110: strcpy((char *)data, node == 1 ? "node1" : "node2"); break;
    case 0x8111: node_info(data, node); break;
    case 0x8115: data[17] = node, data[19] = 1, memcpy(data + 29, "\2\2\2\x14\x50\0\x11", 7); break;
    case 0x8116: data[0] = data[1] = 0xff; break;
    case 0x0311: node_info(record + 4, record[1]); break;
    case 0x0333: record[8] = record[9] = 0xff; break;
    case 0x0335: break; /* The request already has both LIDs. */
    case 0x0401: break;
    case 0x0412: data[5] = 40 + lid; break;
    default: abort();
    }
    packet[3] = 0x81;
}

int umad_send(int handle, int agent, struct message *message, int length, int timeout, int retries) {
    struct address *to = &message->address;
    int class = message->packet[1], is_lost = 0;
    if (agent != class || message->packet[3] != 1 || queued[handle] == QUEUE) abort();
    if (class != 0x81) {
        is_lost = to->queue_pair != 1 || to->key_slot != 1 || (class == 3 && to->lid != 1);
#ifdef GLOBAL
        uint64_t gid[] = {htobe64(PREFIX), htobe64(class == 3 ? 0x0200000000000002 : to->lid)};
        if (!to->is_global) return errno = EINVAL, -EIO;
        is_lost |= memcmp(to->gid, gid, 16) != 0;
#else
        is_lost |= to->is_global;
#endif
    } else if (to->is_global) {
        abort();
    }
    struct message *reply = &queues[handle][queued[handle]++];
    *reply = *message;
    if (is_lost) reply->status = ETIMEDOUT;
    else answer(reply->packet, to->lid);
    return 0;
}

int umad_recv(int handle, struct message *message, int *length, int timeout) {
    if (!queued[handle]) return -(errno = ETIMEDOUT);
    *message = queues[handle][--queued[handle]];
    return message->agent;
}
