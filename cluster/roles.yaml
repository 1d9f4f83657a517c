# The two instance profiles that cluster/config.yaml names, as a CloudFormation template. docs/cluster.md has the command.
AWSTemplateFormatVersion: "2010-09-09"
Description: Roles for the head and the workers of a tmlc-dist cluster

Parameters:
  Bucket:
    Type: String
    Description: Every node may read this bucket
  Prefix:
    Type: String
    Default: tmlc
    Description: Every node may write under this prefix of it, which TMLC_OUTPUT_DIR names
  ClusterName:
    Type: String
    Default: tmlc
    Description: The head may start and end only instances that are tagged with this cluster_name

Resources:
  StoragePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: !Sub arn:aws:s3:::${Bucket}
          - Effect: Allow
            Action: s3:GetObject
            Resource: !Sub arn:aws:s3:::${Bucket}/*
          - Effect: Allow
            Action: [s3:PutObject, s3:DeleteObject]
            Resource: !Sub arn:aws:s3:::${Bucket}/${Prefix}/*

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: !Sub ${ClusterName}-worker
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: !Sub ${ClusterName}-head
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ec2:DescribeInstances
                Resource: "*"  # AWS has no narrower form of this
              - Effect: Allow
                Action: ec2:RunInstances
                Resource: !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition: {StringEquals: {"aws:RequestTag/ray-cluster-name": !Ref ClusterName}}
              - Effect: Allow  # what a new instance is made from
                Action: ec2:RunInstances
                Resource:
                  - !Sub arn:aws:ec2:${AWS::Region}::image/*
                  - !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/*
                  - !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
                  - !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:security-group/*
                  - !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:subnet/*
                  - !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:volume/*
              - Effect: Allow  # tags that are given at launch
                Action: ec2:CreateTags
                Resource: !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": !Ref ClusterName}}
              - Effect: Allow  # without this, AWS launches no worker
                Action: iam:PassRole
                Resource: !GetAtt WorkerRole.Arn
                Condition: {StringEquals: {"iam:PassedToService": ec2.amazonaws.com}}
              - Effect: Allow  # to look up the machine image
                Action: ssm:GetParameters
                Resource: !Sub arn:aws:ssm:${AWS::Region}::parameter/aws/service/deeplearning/*

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: !Sub ${ClusterName}-head
      Roles: [!Ref HeadRole]

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: !Sub ${ClusterName}-worker
      Roles: [!Ref WorkerRole]
