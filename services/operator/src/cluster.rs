//! Access to the API server for one job. It changes only objects that the job owns.

use crate::common::{NAME, Result};
use crate::objects::{self, DRAINING, JOB, MEMBER};
use crate::observe::ObservedPod;
use crate::resource::{CollectiveJob, Status};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Pod, Secret};
use k8s_openapi::jiff::Timestamp;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
    PostParams,
};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::fmt::Debug;

/// A kind of object in a namespace.
pub trait Kind:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned
{
}

impl<K> Kind for K where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
        + Clone
        + Debug
        + DeserializeOwned
{
}

pub struct Cluster {
    client: Client,
    pub job: CollectiveJob,
}

impl Cluster {
    /// Reads the job from the API server, since the cached copy may lack the latest status. Returns
    /// `None` if the job is deleted.
    pub async fn open(client: Client, job: &CollectiveJob) -> Result<Option<Self>> {
        let stale = Self { client, job: job.clone() };
        let job = stale.get::<CollectiveJob>(&job.name_any()).await?;
        let job = job.filter(|job| job.metadata.deletion_timestamp.is_none());
        Ok(job.map(|job| Self { job, ..stale }))
    }

    fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.job.namespace().unwrap_or_default())
    }

    fn owns(&self, object: &impl Resource) -> bool {
        let uid = self.job.meta().uid.as_ref();
        object.owner_references().iter().any(|owner| Some(&owner.uid) == uid)
    }

    pub async fn get<K: Kind>(&self, name: &str) -> Result<Option<K>> {
        Ok(self.api().get_opt(name).await.map_err(cannot::<K>("read", name))?)
    }

    pub async fn get_own<K: Kind>(&self, name: &str) -> Result<Option<K>> {
        match self.get::<K>(name).await? {
            Some(other) if !self.owns(&other) => {
                Err(format!("the {} {name} exists, and is not this job's", K::kind(&())).into())
            }
            own => Ok(own),
        }
    }

    /// Lists the job's pods. It fails while a deleted job of the same name still has pods, since
    /// those would be behind this job's Services, and make their nodes keep the old token.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        let label = ListParams::default().labels(&format!("{JOB}={}", self.job.name_any()));
        let list =
            self.api::<Pod>().list(&label).await.map_err(cannot::<Pod>("list", "objects"))?;
        let (own, others): (Vec<_>, _) = list.into_iter().partition(|pod| self.owns(pod));
        let is_left_over = |pod: &&Pod| {
            pod.owner_references().iter().any(|owner| owner.kind == CollectiveJob::kind(&()))
                && !ObservedPod::new(pod, 1, Timestamp::now()).is_overdue
        };
        match others.iter().find(is_left_over).map(Pod::name_any) {
            Some(pod) => Err(format!("waiting for pod {pod} of a deleted job to stop").into()),
            None => Ok(own),
        }
    }

    /// Applies an object. Fails if an object of that name exists and belongs to someone else.
    pub async fn apply<K: Kind>(&self, object: Value) -> Result<K> {
        self.get_own::<K>(name_of(&object)).await?;
        self.force(object).await
    }

    /// Creates an immutable object, unless the job already has it.
    pub async fn create_if_missing<K: Kind>(&self, object: Value) -> Result<K> {
        match self.get_own(name_of(&object)).await? {
            Some(own) => Ok(own),
            None => self.force(object).await,
        }
    }

    async fn force<K: Kind>(&self, mut object: Value) -> Result<K> {
        object["apiVersion"] = json!(K::api_version(&()));
        object["kind"] = json!(K::kind(&()));
        let name = name_of(&object);
        let params = PatchParams::apply(NAME).force();
        let applied = self.api().patch(name, &params, &Patch::Apply(&object)).await;
        Ok(applied.map_err(cannot::<K>("apply", name))?)
    }

    /// Returns the job's token, and generates it on first use.
    pub async fn token(&self) -> Result<String> {
        let fresh = allrail_wire::Token::generate()?;
        let secret: Secret =
            self.create_if_missing(objects::secret(&self.job, fresh.reveal())).await?;
        let bytes = secret.data.unwrap_or_default().remove(objects::TOKEN).unwrap_or_default();
        Ok(String::from_utf8(bytes.0)?)
    }

    pub async fn mark_member(&self, pod: &str) -> Result<()> {
        self.mark(pod, json!({"labels": {MEMBER: "true"}})).await
    }

    pub async fn mark_draining(&self, pod: &str, now: Timestamp) -> Result<()> {
        self.mark(pod, json!({"labels": {MEMBER: null}, "annotations": {DRAINING: now}})).await
    }

    async fn mark(&self, pod: &str, metadata: Value) -> Result<()> {
        let mark = Patch::Merge(json!({"metadata": metadata}));
        let marked = self.api::<Pod>().patch(pod, &PatchParams::default(), &mark).await;
        Ok(marked.map(drop).map_err(cannot::<Pod>("mark", pod))?)
    }

    pub async fn delete<K: Kind>(&self, name: &str) -> Result<()> {
        match self.api::<K>().delete(name, &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            other => Ok(other.map(drop).map_err(cannot::<K>("delete", name))?),
        }
    }

    /// Merges `status` into an object's, unless the object has changed since it was read.
    pub async fn merge_status<K: Kind>(&self, object: &K, status: Value) -> Result<()> {
        let name = object.name_any();
        let metadata = json!({"resourceVersion": object.resource_version()});
        let patch = Patch::Merge(json!({"metadata": metadata, "status": status}));
        match self.api::<K>().patch_status(&name, &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => Ok(()),
            other => Ok(other.map(drop).map_err(cannot::<K>("update", &name))?),
        }
    }

    /// Reads an object that belongs to no namespace.
    pub async fn get_global(&self, kind: &GroupVersionKind, name: &str) -> Result<Value> {
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &ApiResource::from_gvk(kind));
        let cannot = |cause| format!("cannot read the {} {name}: {}", kind.kind, describe(&cause));
        Ok(api.get(name).await.map_err(cannot)?.data)
    }

    /// Writes the status. Returns false if the job has changed since it was read. It is then
    /// reconciled again.
    pub async fn store_status(&mut self, status: &Status) -> Result<bool> {
        if self.job.status.as_ref() == Some(status) {
            return Ok(true);
        }
        let job = CollectiveJob { status: Some(status.clone()), ..self.job.clone() };
        let name = job.name_any();
        match self.api().replace_status(&name, &PostParams::default(), &job).await {
            Ok(job) => self.job = job,
            Err(kube::Error::Api(status)) if status.is_conflict() => return Ok(false),
            Err(cause) => return Err(cannot::<CollectiveJob>("update", &name)(cause).into()),
        }
        Ok(true)
    }
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

fn cannot<K: Kind>(verb: &str, name: &str) -> impl Fn(kube::Error) -> String {
    move |cause| format!("cannot {verb} the {} {name}: {}", K::kind(&()), describe(&cause))
}

/// The API server's message if it has answered, or else the client's error.
pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}
