use crate::{
    End, NodeKind,
    testing::{EDR, tree},
};

#[test]
fn a_spine_with_a_host_or_an_aggregation_node_stays_in_its_tier() {
    let mut fabric = tree();
    for (spine, description) in
        [("spine1", "manager"), ("spine2", "Aggregation Node"), ("spine2", "Aggregation Node")]
    {
        let (node, spine) = (fabric.add(NodeKind::Adapter, description, 1), fabric.end(spine, 0).node);
        fabric.plug([End { node, port: 1 }, End { node: spine, port: node as u8 }], EDR);
    }
    assert_eq!(fabric.tiers()[5..12], [0, 2, 2, 1, 1, 1, 0]);
}
