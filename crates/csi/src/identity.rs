//! What the driver is called, and what it can do.

use crate::driver::Driver;
use crate::error::Result;
use crate::proto::*;

impl Driver {
    pub(crate) fn get_plugin_info(&self, _: GetPluginInfoRequest) -> Result<GetPluginInfoResponse> {
        let (name, vendor_version) = ("ublk-crypt".into(), env!("CARGO_PKG_VERSION").into());
        Ok(GetPluginInfoResponse { name, vendor_version, manifest: Default::default() })
    }

    /// Even without ublk. The sidecars would not start otherwise, and no claim would be told why.
    pub(crate) fn probe(&self, _: ProbeRequest) -> Result<ProbeResponse> {
        Ok(ProbeResponse { ready: Some(true) })
    }

    pub(crate) fn get_plugin_capabilities(
        &self,
        _: GetPluginCapabilitiesRequest,
    ) -> Result<GetPluginCapabilitiesResponse> {
        use plugin_capability::{Service, Type, VolumeExpansion, service, volume_expansion};
        let service = |kind: service::Type| Type::Service(Service { r#type: kind.into() });
        let kinds = [
            service(service::Type::ControllerService),
            service(service::Type::VolumeAccessibilityConstraints),
            Type::VolumeExpansion(VolumeExpansion {
                r#type: volume_expansion::Type::Online.into(),
            }),
        ];
        let capabilities = kinds.map(|kind| PluginCapability { r#type: Some(kind) }).into();
        Ok(GetPluginCapabilitiesResponse { capabilities })
    }

    pub(crate) fn controller_get_capabilities(
        &self,
        _: ControllerGetCapabilitiesRequest,
    ) -> Result<ControllerGetCapabilitiesResponse> {
        use controller_service_capability::rpc::Type::*;
        use controller_service_capability::{Rpc, Type};
        let calls = [
            CreateDeleteVolume,
            ListVolumes,
            GetCapacity,
            CloneVolume,
            CreateDeleteSnapshot,
            ListSnapshots,
        ];
        let wrapped = calls.map(|call| Some(Type::Rpc(Rpc { r#type: call.into() })));
        let capabilities = wrapped.map(|r#type| ControllerServiceCapability { r#type }).into();
        Ok(ControllerGetCapabilitiesResponse { capabilities })
    }

    pub(crate) fn node_get_capabilities(
        &self,
        _: NodeGetCapabilitiesRequest,
    ) -> Result<NodeGetCapabilitiesResponse> {
        use node_service_capability::rpc::Type::*;
        use node_service_capability::{Rpc, Type};
        let calls = [StageUnstageVolume, ExpandVolume, GetVolumeStats, VolumeCondition];
        let wrapped = calls.map(|call| Some(Type::Rpc(Rpc { r#type: call.into() })));
        let capabilities = wrapped.map(|r#type| NodeServiceCapability { r#type }).into();
        Ok(NodeGetCapabilitiesResponse { capabilities })
    }
}
